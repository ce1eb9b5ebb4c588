//! Where a layer keeps what its adapters have become.

use super::set::Active;
use super::{Adapters, Factors};
use crate::ops::{Revision, Update};
use candle_core::{DType, Device, Result};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

/// The part of a stored layer that a weight is, and where its adapters come from.
#[derive(Debug)]
pub(crate) struct Target {
    pub layer: String,
    /// Of the whole stored layer.
    pub dims: [usize; 2],
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The model's.
    pub dtype: DType,
    /// From the adapter that lies beside the weights.
    pub own: Option<Factors>,
    pub adapters: Option<Adapters>,
}

impl Target {
    fn update(&self, factors: &Factors, strength: f64, first_output: usize) -> Result<Update> {
        factors.require_fit(&self.layer, &self.dims)?;
        let down = factors.down.narrow(1, self.cols.start, self.cols.len())?;
        let up = factors.up.narrow(0, self.rows.start, self.rows.len())?;
        let up = (up.to_dtype(DType::F32)? * (factors.scale * strength))?;
        Ok(Update { first_output, down: down.to_dtype(DType::F32)?, up })
    }
}

type Pack<T> = Box<dyn Fn(&[Update]) -> Result<T> + Send + Sync>;

/// What a layer needs to apply its adapters, if it has any at present.
pub(crate) struct Slot<T> {
    /// Each with the first of its outputs in the layer.
    targets: Vec<(usize, Arc<Target>)>,
    pack: Pack<T>,
    device: Device,
    revision: Option<Arc<Revision>>,
    present: RwLock<Option<T>>,
    /// During a change, first what is to come and then what has been.
    spare: Mutex<Option<T>>,
}

impl<T: Send + Sync + 'static> Slot<T> {
    /// `None` without targets. `pack` gets one or more updates, and its result must be complete on
    /// `device`.
    pub(crate) fn new(
        targets: Vec<(usize, Arc<Target>)>,
        device: &Device,
        pack: impl Fn(&[Update]) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Option<Arc<Self>>> {
        let Some((_, first)) = targets.first() else { return Ok(None) };
        let adapters = first.adapters.clone();
        let slot = Arc::new(Self {
            targets,
            pack: Box::new(pack),
            device: device.clone(),
            revision: adapters.as_ref().map(Adapters::revision),
            present: RwLock::default(),
            spare: Mutex::default(),
        });
        adapters.unwrap_or_default().register(slot.clone())?;
        Ok(Some(slot))
    }

    /// Hold the guard until the work that reads it is queued.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Option<T>> {
        self.revision.iter().for_each(Revision::note);
        self.present.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn spare(&self) -> MutexGuard<'_, Option<T>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A slot of any kind. It changes in three steps, so that all slots of a model change or none does.
pub(super) trait AnySlot: Send + Sync {
    fn layers(&self) -> Vec<&str>;
    /// The device of what is not in use, if there is any.
    fn spare_device(&self) -> Option<&Device>;
    fn prepare(&self, active: &[Active]) -> Result<()>;
    /// Puts what is prepared to use.
    fn swap(&self);
    /// Frees what is not in use.
    fn discard(&self);
}

impl<T: Send + Sync + 'static> AnySlot for Slot<T> {
    fn layers(&self) -> Vec<&str> {
        self.targets.iter().map(|(_, target)| &*target.layer).collect()
    }

    fn spare_device(&self) -> Option<&Device> {
        self.spare().is_some().then_some(&self.device)
    }

    fn prepare(&self, active: &[Active]) -> Result<()> {
        let mut updates = Vec::new();
        for (first_output, target) in &self.targets {
            let added = active
                .iter()
                .filter_map(|adapter| Some((adapter.layers.get(&target.layer)?, adapter.strength)));
            for (factors, strength) in target.own.iter().map(|own| (own, 1.)).chain(added) {
                let update = target.update(factors, strength, *first_output)?;
                updates.extend((strength != 0.).then_some(update));
            }
        }
        *self.spare() = (!updates.is_empty()).then(|| (self.pack)(&updates)).transpose()?;
        Ok(())
    }

    fn swap(&self) {
        let mut present = self.present.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(&mut *present, &mut *self.spare());
    }

    fn discard(&self) {
        *self.spare() = None;
    }
}

impl<T: Send + Sync + 'static> fmt::Debug for Slot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Slot").field(&self.layers()).finish()
    }
}
