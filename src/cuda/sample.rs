//! Sampling, whose kernels read each row's options from a table on the device.

use super::abi;
use super::call::Call;
use crate::format::{self, Choice, NEGLIGIBLE_SCORE};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};
use std::mem::offset_of;

macro_rules! assert_same_layout {
    ($name:ident: $($field:ident),+) => {
        const _: () = assert!(size_of::<abi::$name>() == size_of::<format::$name>());
        $(const _: () = assert!(offset_of!(abi::$name, $field) == offset_of!(format::$name, $field));)+
    };
}

assert_same_layout!(Draw: key, inverse_temperature, top_k, top_p, min_p, repetition_penalty,
    presence_penalty, context_start, context_len, prompt_len, has_logprobs, likeliest);
assert_same_layout!(Logprob: token, logprob);
const _: () = assert!(abi::MAX_LIKELIEST == format::MAX_LIKELIEST);

/// A [`Choice`] for each row, as U32.
pub(crate) fn sample(device: &CudaDevice, logits: &Tensor, table: &Tensor) -> Result<CudaStorage> {
    let (rows, cols) = logits.dims2()?;
    let (chunks, cuts) = (rows * cols.div_ceil(abi::SAMPLE_CHUNK), rows * abi::CUT_HISTOGRAMS);
    Call::produce(device, (DType::U32, rows * size_of::<Choice>() / 4), |call, out| {
        let args = abi::Sample {
            logits: call.read(logits)?,
            table: call.read(table)?,
            scores: call.scratch(4 * rows * cols),
            summaries: call.scratch(chunks * size_of::<abi::ChunkSummary>()),
            likeliest: call.scratch(8 * chunks * abi::MAX_LIKELIEST),
            histograms: call.scratch(8 * cuts * abi::CUT_BINS),
            cuts: call.scratch(cuts * size_of::<abi::Cut>()),
            out,
            table_len: table.elem_count() as i64,
            rows: rows as i32,
            cols: cols as i32,
            negligible_score: NEGLIGIBLE_SCORE,
        };
        // SAFETY: the table has a draw for each row, and the kernels bound what a draw points to.
        unsafe { call.launch(abi::fp8_sample, &args) }
    })
}
