//! One page of a list.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT_PAGE_SIZE: usize = 20;
pub const MAX_PAGE_SIZE: usize = 1000;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    pub items: Vec<T>,
    pub pagination: Pagination,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pagination {
    /// From 1.
    pub page: usize,
    pub page_size: usize,
    pub total_items: usize,
    pub total_pages: usize,
    pub has_next_page: bool,
}

/// The query parameters `page` and `pageSize`.
#[derive(Clone, Copy, Debug)]
pub struct PageRequest {
    page: usize,
    size: usize,
}

impl PageRequest {
    pub fn new(page: Option<NonZeroUsize>, size: Option<NonZeroUsize>) -> Result<Self, String> {
        match size.map_or(DEFAULT_PAGE_SIZE, NonZeroUsize::get) {
            size @ ..=MAX_PAGE_SIZE => Ok(Self { page: page.map_or(1, NonZeroUsize::get), size }),
            size => Err(format!("pageSize must be at most {MAX_PAGE_SIZE}, not {size}")),
        }
    }

    /// This page of `all`. Only its own items are described.
    pub fn of<A, T>(self, all: Vec<A>, describe: impl FnMut(A) -> T) -> Page<T> {
        let total_pages = all.len().div_ceil(self.size);
        let pagination = Pagination {
            page: self.page,
            page_size: self.size,
            total_items: all.len(),
            total_pages,
            has_next_page: self.page < total_pages,
        };
        let items = all.into_iter().skip((self.page - 1).saturating_mul(self.size)).take(self.size);
        Page { items: items.map(describe).collect(), pagination }
    }
}
