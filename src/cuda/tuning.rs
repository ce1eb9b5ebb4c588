//! The kernel variants that the tests run on a device. `src/variant.rs` explains the settings.

use super::chip::Chip;
use crate::variant::Tuning;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};

/// Between them these reach every kernel and every way of feeding one.
const MMA_VARIANTS: [&str; 6] = [
    "mma",
    "mma,gemv=1",
    "mma,tokens=16,stream=1",
    "mma,tokens=128,width=128,fp8=0,stream=1",
    "mma,tokens=128,width=256,fp8=0",
    "mma,tokens=128,width=256,fp8=1,stream=1",
];
const HOPPER_VARIANTS: [&str; 21] = [
    "default",
    "latency=0,fp8=1",
    "tokens=8,width=64,split=1",
    "tokens=8,width=128,split=8",
    "tokens=16,width=64,split=3,tma=0",
    "tokens=16,width=128,split=1",
    "tokens=32,width=64,split=2",
    "tokens=32,width=128,split=2",
    "tokens=64,split=3,tma=0",
    "tokens=32,fp8=1,split=2",
    "tokens=64,fp8=1,stream=1,tma=0",
    "tokens=64,fp8=1,split=3,sort=1",
    "tokens=128,width=128,split=4,stage=1",
    "tokens=128,width=256,pair=1,sort=1,stage=1",
    "tokens=128,width=256,tma=0",
    "tokens=16,width=128,stream=1",
    "tokens=128,width=256,pair=1,stream=1",
    "tokens=128,width=192,pair=1,stage=1,fold=1",
    "tokens=128,width=128,stream=1,fold=1",
    "tokens=128,width=160,pair=1,stage=1,stream=1",
    "tokens=128,width=160,pair=0,stage=0,fold=1",
];

pub(crate) fn kernel_names(device: &CudaDevice) -> Result<Vec<&'static str>> {
    let stream = device.cuda_stream();
    stream.context().bind_to_thread().w()?;
    Ok(variants_of(&Chip::of(stream.context(), &Tuning::current()?)?))
}

pub(super) fn variants_of(chip: &Chip) -> Vec<&'static str> {
    let hopper = if chip.has_wgmma { &HOPPER_VARIANTS[..] } else { &[] };
    [hopper, &MMA_VARIANTS].concat()
}
