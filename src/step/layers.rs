//! The memory of a cache's layers.

use super::state::{Capacity, Kind, State};
use crate::error::about;
use crate::format::PAGE_TOKENS;
use crate::format::limits::MAX_LAYERS;
use crate::ops::{KvPages, Owner, StatePool};
use candle_core::{DType, Device, Result, Shape, bail};
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug)]
pub(super) struct Layers {
    /// For each of the model's layers.
    pub places: Vec<Place>,
    pub paged: Vec<KvPages>,
    pub recurrent: Vec<Vec<StatePool>>,
    /// Layers with the same window share one, whatever their shapes.
    pub tables: Vec<PageTable>,
    pub device: Device,
}

/// Where a layer's state is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    None,
    Paged(usize),
    Recurrent(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PageTable {
    pub id: u64,
    pub window: usize,
}

pub(super) fn check_layer_count(layers: usize) -> Result<()> {
    if !(1..=MAX_LAYERS).contains(&layers) {
        bail!("the KV cache has {layers} layers; expected 1 to {MAX_LAYERS}")
    }
    Ok(())
}

impl Layers {
    pub fn new(states: &[State], capacity: Capacity, device: &Device) -> Result<Self> {
        check_layer_count(states.len())?;
        let (places, paged, recurrent, tables) = Default::default();
        let mut layers = Self { places, paged, recurrent, tables, device: device.clone() };
        for (index, state) in states.iter().enumerate() {
            let place = layers.add(state, capacity);
            layers.places.push(place.map_err(|error| about(format!("layer {index}"), error))?);
        }
        Ok(layers)
    }

    fn add(&mut self, state: &State, capacity: Capacity) -> Result<Place> {
        match (&state.kind, state.window) {
            (&Kind::Paged(shape, dtype), window @ (None | Some(1..))) => {
                let table = self.table_of(window.unwrap_or(usize::MAX));
                let mut pages = KvPages::new(shape, table.pages(capacity), dtype, &self.device)?;
                pages.owner = Some(Owner { table: table.id, layer: self.paged.len() });
                self.paged.push(pages);
                Ok(Place::Paged(self.paged.len() - 1))
            }
            (_, Some(window)) => bail!(
                "the state has a window of {window}; expected one of 1 or more, on `State::paged`"
            ),
            (Kind::Recurrent(tensors), _) => {
                let pool = |(shape, dtype): &(Shape, DType)| {
                    StatePool::new(shape, capacity.recurrent_states, *dtype, &self.device)
                };
                self.recurrent.push(tensors.iter().map(pool).collect::<Result<_>>()?);
                Ok(Place::Recurrent(self.recurrent.len() - 1))
            }
            _ => Ok(Place::None),
        }
    }

    fn table_of(&mut self, window: usize) -> PageTable {
        self.tables.iter().copied().find(|table| table.window == window).unwrap_or_else(|| {
            let table = PageTable { id: PageTable::new_id(), window };
            self.tables.push(table);
            table
        })
    }

    pub fn copy_page(&self, table: usize, from: u32, to: u32) -> Result<()> {
        let mut own = self.paged.iter().filter(|pages| self.tables[table].has(pages));
        own.try_for_each(|pages| pages.copy_page(from, to))
    }

    /// Copies each pool that is too small into a larger one, a layer at a time. One that grew before
    /// a failure is only larger than it need be.
    pub fn grow(&mut self, capacity: Capacity) -> Result<()> {
        for table in &mut self.tables {
            // Older batches and older clones of the pages then belong to no table of this cache.
            let (old, count) =
                (std::mem::replace(&mut table.id, PageTable::new_id()), table.pages(capacity));
            let owners = self.paged.iter_mut().filter_map(|pages| pages.owner.as_mut());
            owners.filter(|owner| owner.table == old).for_each(|owner| owner.table = table.id);
            let is_small = |pages: &&mut KvPages| table.has(pages) && pages.page_count() < count;
            for pages in self.paged.iter_mut().filter(is_small) {
                *pages = pages.grown(count)?;
            }
        }
        let slots = capacity.recurrent_states;
        for pool in self.recurrent.iter_mut().flatten().filter(|pool| pool.rows.dims()[0] <= slots)
        {
            let grown = StatePool::new(&pool.shape, slots, pool.rows.dtype(), &self.device)?;
            grown.rows.slice_set(&pool.rows, 0, 0)?;
            *pool = grown;
        }
        Ok(())
    }
}

impl PageTable {
    fn new_id() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    pub fn pages(self, capacity: Capacity) -> usize {
        capacity.tokens_under(self.window).div_ceil(PAGE_TOKENS)
    }

    fn has(self, pages: &KvPages) -> bool {
        pages.owner.is_some_and(|owner| owner.table == self.id)
    }
}
