//! What the ops of one thread tell a CUDA graph that is being built, and where it puts their memory.

use super::abi::{self, Pointer};
use candle_core::{Result, Tensor};
use std::cell::RefCell;
use std::collections::HashMap;

/// Of scratch memory. A dry run's made-up addresses start here: aligned and not null, they make it
/// take the same branches as the real run.
pub(super) const ALIGNMENT: usize = 256;

thread_local! {
    static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

/// What one pass over the ops has seen.
#[derive(Default)]
pub(super) struct Pass {
    outputs: Vec<Output>,
    /// The index of the output at an address.
    pub by_address: HashMap<Pointer, usize>,
    /// Every tensor that a kernel read, by the address of its memory. While they are held, no other
    /// tensor can get one of these addresses.
    pub inputs: HashMap<Pointer, Tensor>,
    scratch_bytes: usize,
    /// Something happened that a graph of kernels would leave out.
    pub is_incomplete: bool,
    /// Only in the second pass.
    placement: Option<Placement>,
}

/// The result of one op.
struct Output {
    bytes: usize,
    /// The last op that reads it.
    last_use: Option<usize>,
}

pub(super) struct Placement {
    pub builder: Box<abi::GraphBuilder>,
    pub scratch: Pointer,
    /// Where each op's result lies. The ops' final results stay where they are allocated.
    pub outputs: Vec<Option<Pointer>>,
}

/// Calls `body` if this thread is making a graph.
pub(super) fn with_pass<T>(body: impl FnOnce(&mut Pass) -> T) -> Option<T> {
    PASS.with_borrow_mut(|pass| pass.as_mut().map(body))
}

impl Pass {
    /// The second pass, whose launches become nodes.
    pub fn placed(placement: Placement) -> Self {
        Self { placement: Some(placement), ..Self::default() }
    }

    pub fn run(self, ops: impl Fn() -> Result<Vec<Tensor>>) -> Result<(Vec<Tensor>, Self)> {
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                PASS.take();
            }
        }
        PASS.set(Some(self));
        let _also_on_errors = End;
        Ok((ops()?, PASS.take().unwrap_or_default()))
    }

    /// Where kernels are to find the tensor whose memory begins at `start`.
    pub fn input(&mut self, tensor: &Tensor, start: Pointer) -> Pointer {
        self.inputs.entry(start).or_insert_with(|| tensor.clone());
        let Some(&index) = self.by_address.get(&start) else { return start };
        self.outputs[index].last_use = Some(self.outputs.len() - 1);
        self.address_of(index).unwrap_or(start)
    }

    /// Where kernels are to write the result that was allocated at `start`.
    pub fn output(&mut self, start: Pointer, bytes: usize) -> Pointer {
        self.by_address.insert(start, self.outputs.len());
        self.outputs.push(Output { bytes, last_use: None });
        self.address_of(self.outputs.len() - 1).unwrap_or(start)
    }

    /// Scratch memory that the graph keeps, in the second pass.
    pub fn scratch(&mut self, bytes: usize) -> Option<Pointer> {
        self.scratch_bytes = self.scratch_bytes.max(bytes);
        self.placement.as_ref().map(|placement| placement.scratch)
    }

    /// The host address of what launches add their nodes to, in the second pass.
    pub fn builder(&mut self) -> Pointer {
        self.placement.as_mut().map_or(0, |placement| &raw mut *placement.builder as Pointer)
    }

    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    fn address_of(&self, output: usize) -> Option<Pointer> {
        *self.placement.as_ref()?.outputs.get(output)?
    }

    /// The offset of each output but the `finals`, and the bytes that they and the scratch take.
    /// `None` if no kernel read an output, for then one of candle's own ops did.
    pub fn lay_out(&self, finals: &[usize]) -> Option<(Vec<Option<usize>>, usize)> {
        let scratch = self.scratch_bytes.next_multiple_of(ALIGNMENT);
        let (mut offsets, mut total) = (Vec::new(), scratch);
        // The start, the end and the last use of each, in the order of their starts.
        let mut live: Vec<(usize, usize, usize)> = Vec::new();
        for (index, output) in self.outputs.iter().enumerate() {
            if finals.contains(&index) {
                offsets.push(None);
                continue;
            }
            live.retain(|&(.., last_use)| last_use >= index);
            let (bytes, mut start) = (output.bytes.next_multiple_of(ALIGNMENT), scratch);
            let mut place = 0;
            while live.get(place).is_some_and(|&(next, ..)| next < start + bytes) {
                (start, place) = (live[place].1, place + 1);
            }
            live.insert(place, (start, start + bytes, output.last_use?));
            offsets.push(Some(start));
            total = total.max(start + bytes);
        }
        Some((offsets, total))
    }

    /// Whether this pass did what `first` did. A tensor that candle's own ops made between two of
    /// ours is new in each pass.
    pub fn repeats(&self, first: &Self) -> bool {
        let sizes = |pass: &Self| {
            pass.outputs.iter().map(|out| (out.bytes, out.last_use)).collect::<Vec<_>>()
        };
        let is_known =
            |start| self.by_address.contains_key(start) || first.inputs.contains_key(start);
        !self.is_incomplete
            && (sizes(self), self.scratch_bytes) == (sizes(first), first.scratch_bytes)
            && self.inputs.keys().all(is_known)
    }
}
