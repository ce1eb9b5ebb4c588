//! The ops of recurrent layers, against their twins in F64.

mod gated_norm;
mod layer;
mod refusals;
mod scan;
mod twin;

use candle_core::DType;

/// The documented error of a scan with its convolution and its norm.
fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1e-2,
        DType::F16 => 2e-3,
        _ => 2e-5,
    }
}
