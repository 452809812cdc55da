//! Reads a user's ranges from a file in the format of subuid(5).

use std::io;

use crate::IoContext;

/// The kernel takes a map of one page, and a line has up to 33 bytes.
const MAX_RANGES: usize = 100;

/// A line of a namespace's map: the first id inside, the first outside, and their number.
pub type Line = [u32; 3];

/// Id 0 is the daemon's own, and the ranges follow from 1 on.
pub struct IdMap(Vec<Line>);

impl IdMap {
    /// The ranges of the user with this `uid` and `name`. `own` is the id that becomes 0.
    pub fn read(path: &str, uid: u32, name: Option<&str>, own: u32) -> io::Result<Self> {
        let text = crate::text::to_utf8(&std::fs::read(path).context(format_args!("read {path}"))?);
        let is_owner = |owner: &str| Some(owner) == name || owner.parse() == Ok(uid);
        let map = Self::parse(&String::from_utf8_lossy(&text), is_owner, own);
        if map.count() == 1 {
            return Err(io::Error::other(format!("{path} has no range for uid {uid}")));
        }
        Ok(map)
    }

    fn parse(text: &str, is_owner: impl Fn(&str) -> bool, own: u32) -> Self {
        let range = |line: &str| {
            let [owner, start, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
            let start: u32 = start.parse().ok()?;
            let end = start.checked_add(count.parse().ok()?)?;
            is_owner(owner).then_some((start, end))
        };
        let mut ranges: Vec<_> = text.lines().filter_map(range).collect();
        ranges.sort_unstable();
        let mut map = Self(vec![[0, own, 1]]);
        let mut taken = 0;
        // The kernel refuses a map that names an id twice.
        for (start, end) in ranges {
            for (start, end) in [(start, end.min(own)), (start.max(own.saturating_add(1)), end)] {
                let start = start.max(taken);
                if start < end && map.0.len() <= MAX_RANGES {
                    map.0.push([map.count(), start, end - start]);
                    taken = end;
                }
            }
        }
        map
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|[_, _, count]| count).sum()
    }

    pub fn lines(&self) -> Vec<Line> {
        self.0.clone()
    }

    /// The same ids, each mapped to itself.
    pub fn unchanged_lines(&self) -> Vec<Line> {
        self.0.iter().map(|&[_, outside, count]| [outside, outside, count]).collect()
    }

    pub fn inside(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|&[inside, outside, count]| {
            id.checked_sub(outside).filter(|offset| *offset < count).map(|offset| inside + offset)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_sorted_and_name_no_id_twice() {
        let text =
            "me:500:10\r\n\n# note\nother:100:10\nme:505:10\nme:500:10\nme:40:20\nme:x:1\nme:4294967290:99\n";
        let map = IdMap::parse(text, |owner| owner == "me", 50);
        assert_eq!(map.lines(), [[0, 50, 1], [1, 40, 10], [11, 51, 9], [20, 500, 10], [30, 510, 5]]);
        let inside = [50, 40, 514, 515, 100].map(|id| map.inside(id));
        assert_eq!((map.count(), inside), (35, [Some(0), Some(1), Some(34), None, None]));
    }
}
