//! The adapters of one model.

use super::slot::AnySlot;
use super::{Adapter, ByLayer};
use crate::ops::{self, Revision};
use candle_core::{Result, bail};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The LoRA adapters of one model, which can change while it stays loaded. Clones are the same set.
///
/// Load the model with [`QuantConfig::with_adapters`](crate::QuantConfig::with_adapters). Its linear
/// layers and dense MLPs then apply whatever the set holds, and their weights stay as they are.
///
/// A change holds from each layer's next call on, and a change that fails changes nothing. The graphs
/// of a [`KvCache`](crate::KvCache) and of [`ops::Graph`] are recorded again. **A cache keeps the keys
/// and values that it has**, so start new sequences unless a text is to change its adapters midway.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fp8::models::{Decoder, DecoderConfig};
/// use candle_fp8::{Adapter, Adapters, Checkpoint, Format};
///
/// let (dir, adapters) = ("tests/data/qwen3-bf16", Adapters::new());
/// // SAFETY: nothing changes the files while they are mapped.
/// let checkpoint = unsafe { Checkpoint::open(dir)? };
/// let quant = checkpoint.quant_config().with_quantize_on_load(Format::FP8_BLOCK);
/// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
/// let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &quant.with_adapters(&adapters), vb)?;
///
/// adapters.add("style", &Adapter::open("tests/data/adapters/qwen3-bf16")?, 0.8)?;
/// let logits = model.sequence()?.forward(&[1, 2, 3])?;
/// adapters.remove("style")?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Adapters {
    state: Arc<Mutex<State>>,
    revision: Arc<Revision>,
}

#[derive(Default)]
struct State {
    active: Vec<Active>,
    slots: Vec<Weak<dyn AnySlot>>,
}

#[derive(Clone)]
pub(super) struct Active {
    name: String,
    pub strength: f64,
    /// By the model's names.
    pub layers: Arc<ByLayer>,
}

impl Adapters {
    /// A set with no adapters, and no layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `adapter` under a new `name`. `strength` multiplies its own scale, so 1 is as trained.
    ///
    /// Each of its tensors must belong to a layer that has been loaded with this set.
    pub fn add(&self, name: &str, adapter: &Adapter, strength: f64) -> Result<()> {
        let mut state = self.state();
        if state.position(name).is_ok() {
            bail!("there is an adapter named `{name}` already; expected a new name")
        }
        let slots = state.live_slots();
        if slots.is_empty() {
            bail!("no layer takes these adapters; load one with `QuantConfig::with_adapters` first")
        }
        let layers = Arc::new(adapter.place(slots.iter().flat_map(|slot| slot.layers()))?);
        let added =
            Active { name: name.into(), strength: checked(strength)?, layers: layers.clone() };
        self.change(&mut state, &layers, |active| active.push(added))
    }

    /// Gives the adapter `name` another strength. At 0 it costs nothing.
    pub fn set_strength(&self, name: &str, strength: f64) -> Result<()> {
        let mut state = self.state();
        let (index, strength) = (state.position(name)?, checked(strength)?);
        let layers = state.active[index].layers.clone();
        self.change(&mut state, &layers, |active| active[index].strength = strength)
    }

    /// Takes the adapter `name` out, and frees its memory on the device.
    pub fn remove(&self, name: &str) -> Result<()> {
        let mut state = self.state();
        let index = state.position(name)?;
        let layers = state.active[index].layers.clone();
        self.change(&mut state, &layers, |active| drop(active.remove(index)))
    }

    /// The name and strength of each adapter, in the order in which they were added.
    pub fn list(&self) -> Vec<(String, f64)> {
        self.state().active.iter().map(|adapter| (adapter.name.clone(), adapter.strength)).collect()
    }

    pub(super) fn revision(&self) -> Arc<Revision> {
        self.revision.clone()
    }

    /// Fills a new slot, and keeps it up to date while it lives.
    pub(super) fn register(&self, slot: Arc<dyn AnySlot>) -> Result<()> {
        let mut state = self.state();
        slot.prepare(&state.active)?;
        slot.swap();
        state.slots.push(Arc::downgrade(&slot));
        Ok(())
    }

    /// `edit` concerns only `layers`.
    fn change(
        &self,
        state: &mut State,
        layers: &ByLayer,
        edit: impl FnOnce(&mut Vec<Active>),
    ) -> Result<()> {
        let (mut active, mut slots) = (state.active.clone(), state.live_slots());
        edit(&mut active);
        slots.retain(|slot| slot.layers().iter().any(|&layer| layers.contains_key(layer)));
        let outcome = slots.iter().try_for_each(|slot| slot.prepare(&active)).and_then(|()| {
            self.revision.advance(|| slots.iter().for_each(|slot| slot.swap()));
            state.active = active;
            // Any thread may have queued work that reads what is freed next.
            let mut devices: Vec<_> = slots.iter().filter_map(|slot| slot.spare_device()).collect();
            devices.dedup_by_key(|device| device.location());
            devices.into_iter().try_for_each(ops::await_all_streams)
        });
        slots.iter().for_each(|slot| slot.discard());
        outcome
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn position(&self, name: &str) -> Result<usize> {
        let names = || self.active.iter().map(|adapter| &adapter.name);
        match names().position(|other| other == name) {
            Some(index) => Ok(index),
            None => {
                bail!("no adapter is named `{name}`; expected one of {:?}", Vec::from_iter(names()))
            }
        }
    }

    fn live_slots(&mut self) -> Vec<Arc<dyn AnySlot>> {
        self.slots.retain(|slot| slot.strong_count() > 0);
        self.slots.iter().filter_map(Weak::upgrade).collect()
    }
}

fn checked(strength: f64) -> Result<f64> {
    if !(strength as f32).is_finite() {
        bail!("the adapter's strength is {strength}; expected a finite number")
    }
    Ok(strength)
}

impl fmt::Debug for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapters").field(&self.list()).finish()
    }
}
