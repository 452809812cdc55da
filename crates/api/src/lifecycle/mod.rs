//! OpenSandbox's lifecycle API. Its names are camelCase, and its SDKs fail on a `null` in a reply.

mod page;

pub use self::page::{MAX_PAGE_SIZE, Page, PageRequest, Pagination};
