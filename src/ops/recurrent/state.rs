//! A layer's recurrent states, and which of them a pass starts from and saves.

use crate::cpu;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::ops::host::words;
use crate::ops::{check, zeros};
use candle_core::{DType, Result, Shape, Tensor, bail};
use std::cell::Cell;

/// Far more than fit any memory at a real size.
const MAX_RECURRENT_STATES: usize = 1 << 20;

/// One tensor of a recurrent state, for every slot.
#[derive(Debug)]
pub(crate) struct StatePool {
    /// `[1 + slots, elements]`. The first row is `ZERO_STATE`.
    pub rows: Tensor,
    pub shape: Shape,
}

impl StatePool {
    pub fn new(
        shape: &Shape,
        slots: usize,
        dtype: DType,
        device: &candle_core::Device,
    ) -> Result<Self> {
        if !(2..=MAX_RECURRENT_STATES).contains(&slots) {
            bail!("the cache has {slots} recurrent states; expected 2 to {MAX_RECURRENT_STATES}")
        }
        if shape.dims().contains(&0) {
            bail!("a recurrent state has shape {:?}; expected no size of zero", shape.dims())
        }
        check::float("a recurrent state", dtype)?;
        let dims = [&[1 + slots], shape.dims()].concat();
        let rows = zeros("a recurrent state", &dims, dtype, device)?.reshape((1 + slots, ()))?;
        Ok(Self { rows, shape: shape.clone() })
    }

    pub fn row_of(slot: Option<u32>) -> u32 {
        slot.map_or(crate::format::ZERO_STATE, |slot| slot + 1)
    }
}

/// The sequences of a pass. The tensors are U32.
#[derive(Clone, Debug)]
pub(crate) struct Spans {
    pub lengths: Vec<usize>,
    /// Each sequence's first row, and then the end of the last.
    pub starts: Tensor,
    /// For each sequence, the row of the pools that it starts from and the one that it ends in.
    pub before: Tensor,
    pub after: Tensor,
    /// For each token, the row of the pools that takes the state after it, or `ZERO_STATE`. Only a
    /// decoding sequence saves any but its last.
    pub saves: Tensor,
    /// Whether any sequence ends in the row that it starts from.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the CPU compares the rows"))]
    pub is_in_place: bool,
}

impl Spans {
    pub(super) fn on_cpu(&self) -> Result<Vec<cpu::Span>> {
        Ok(cpu::Span::all(&words(&self.starts)?, &words(&self.before)?, &words(&self.saves)?))
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_gpu(&self) -> cuda::Spans<'_> {
        let Self { lengths, starts, before, saves, is_in_place, .. } = self;
        cuda::Spans { lengths, starts, before, saves, is_in_place: *is_in_place }
    }
}

/// Which of a pass's `saves` a layer has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Written {
    Nothing,
    LastStates,
    AllStates,
}

/// One layer's recurrent state in a [`Step`](crate::Step). Give it to a [`Scan`](super::Scan) or a
/// [`ShortConv`](super::ShortConv), or read and write it yourself. Its tensors are those of
/// [`State::recurrent`](crate::State::recurrent), with a first axis for the step's sequences.
#[derive(Clone, Copy, Debug)]
pub struct Recurrent<'a> {
    pub(crate) layer: usize,
    pub(crate) pools: &'a [StatePool],
    pub(crate) spans: &'a Spans,
    pub(crate) written: &'a Cell<Written>,
}

impl Recurrent<'_> {
    /// How many of the step's rows each sequence has. They lie one after the other.
    pub fn lengths(&self) -> &[usize] {
        &self.spans.lengths
    }

    /// The state before the step's tokens.
    pub fn read(&self) -> Result<Vec<Tensor>> {
        self.check_unwritten()?;
        let before = &self.spans.before;
        let read = |pool: &StatePool| pool.rows.index_select(before, 0)?.reshape(self.dims(pool));
        self.pools.iter().map(read).collect()
    }

    /// Sets the state after the step's tokens.
    pub fn write(&self, state: &[Tensor]) -> Result<()> {
        let found: Vec<_> = state.iter().map(|part| (part.dims().to_vec(), part.dtype())).collect();
        let expected: Vec<_> =
            self.pools.iter().map(|pool| (self.dims(pool), pool.rows.dtype())).collect();
        if found != expected {
            bail!("layer {} wrote a state of {found:?}; expected {expected:?}", self.layer)
        }
        for (pool, part) in self.pools.iter().zip(state) {
            let part = part.contiguous()?.reshape((self.lengths().len(), ()))?;
            let rows = self.spans.after.unsqueeze(1)?.broadcast_as(part.shape())?.contiguous()?;
            pool.rows.scatter_set(&rows, &part, 0)?;
        }
        self.written.set(Written::LastStates);
        Ok(())
    }

    fn dims(&self, pool: &StatePool) -> Vec<usize> {
        [&[self.lengths().len()], pool.shape.dims()].concat()
    }

    fn check_unwritten(&self) -> Result<()> {
        if self.written.get() != Written::Nothing {
            bail!("layer {} read its state after it wrote it; expected the reverse", self.layer)
        }
        Ok(())
    }

    /// One of an op's inputs: a row of `cols` floats for each token.
    pub(super) fn input(&self, name: &str, x: &Tensor, cols: usize) -> Result<Tensor> {
        let saves = &self.spans.saves;
        check::strided_input(name, x, &[saves.elem_count(), cols], saves.device())
    }

    /// Runs an op that takes the pools of `state`, and writes all the states that the pass saves.
    pub(super) fn advance(
        &self,
        state: &[(Shape, DType)],
        op: impl FnOnce(Vec<Tensor>, Spans) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.check_unwritten()?;
        let found: Vec<_> =
            self.pools.iter().map(|of| (of.shape.clone(), of.rows.dtype())).collect();
        if found != state {
            bail!("layer {} has a state of {found:?}; expected the op's {state:?}", self.layer)
        }
        let out =
            op(self.pools.iter().map(|pool| pool.rows.clone()).collect(), self.spans.clone())?;
        self.written.set(Written::AllStates);
        Ok(out)
    }
}
