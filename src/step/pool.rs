//! Deals out pages or recurrent states, which forks share.

use std::cmp::Reverse;
use std::collections::HashMap;

/// What a pool's items are.
#[derive(Clone, Copy, Debug)]
pub(super) enum Items {
    /// Of the layers that have this window, which is `usize::MAX` for none.
    Pages {
        table: usize,
        window: usize,
    },
    RecurrentStates,
}

/// The numbers below `capacity`, each with the count of its holders.
#[derive(Debug)]
pub(super) struct Pool {
    pub items: Items,
    pub capacity: usize,
    /// Only of the items that were ever taken.
    holders: Vec<usize>,
    released: Vec<u32>,
}

impl Pool {
    pub fn new(items: Items, capacity: usize) -> Self {
        Self { items, capacity, holders: Vec::new(), released: Vec::new() }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.holders.len() + self.released.len()
    }

    pub fn holders(&self, item: u32) -> usize {
        self.holders[item as usize]
    }

    pub fn take(&mut self) -> Option<u32> {
        let is_fresh = self.released.is_empty() && self.holders.len() < self.capacity;
        if is_fresh {
            self.released.push(self.holders.len() as u32);
            self.holders.push(0);
        }
        self.released.pop().inspect(|&item| self.hold(item))
    }

    pub fn hold(&mut self, item: u32) {
        self.holders[item as usize] += 1;
    }

    pub fn release(&mut self, item: u32) {
        self.holders[item as usize] -= 1;
        if self.holders(item) == 0 {
            self.released.push(item);
        }
    }

    /// The items that all their holders have passed, the oldest first. `passed` has an item once for
    /// each such holder, with the tokens that the holder has gone on since.
    pub fn spare(&self, passed: impl Iterator<Item = (u32, usize)>) -> Vec<u32> {
        let mut found = HashMap::new();
        for (item, age) in passed {
            let (holders, youngest) = found.entry(item).or_insert((0, age));
            (*holders, *youngest) = (*holders + 1, age.min(*youngest));
        }
        found.retain(|&item, &mut (holders, _)| holders == self.holders(item));
        let mut spare: Vec<_> = found.keys().copied().collect();
        spare.sort_by_key(|item| (Reverse(found[item].1), *item));
        spare
    }
}
