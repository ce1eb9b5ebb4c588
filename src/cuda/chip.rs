//! What the choice of kernel needs to know of a device.

use super::{abi, ffi};
use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute as Attribute;
use std::sync::{PoisonError, RwLock};

/// The cluster sizes that K may be split over.
pub(super) const SPLITS: [usize; 4] = [2, 3, 4, 8];

#[derive(Clone, Copy, Debug)]
pub(super) struct Chip {
    pub sms: usize,
    /// Whether this build has the Hopper kernels for this device.
    pub has_wgmma: bool,
    /// The compute capability that the device's code was compiled for, such as 89.
    pub compiled_for: i32,
    /// The shared memory of a block that has an SM to itself, and of one of two.
    pub shared_bytes: [usize; 2],
    /// For each of [`SPLITS`], the clusters that run at once with one block on an SM.
    pub clusters: [usize; SPLITS.len()],
}

impl Chip {
    #[cfg(test)]
    pub const H100: Self = Self {
        sms: 132,
        has_wgmma: true,
        compiled_for: 90,
        shared_bytes: [227 * 1024, 113 * 1024],
        clusters: [66, 39, 30, 15],
    };

    /// `context` is bound to this thread.
    pub fn of(context: &CudaContext) -> Result<Self> {
        static KNOWN: RwLock<Vec<(usize, Chip)>> = RwLock::new(Vec::new());
        let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, chip)) = known.iter().find(|(ordinal, _)| *ordinal == context.ordinal()) {
            return Ok(*chip);
        }
        drop(known);
        let chip = Self::probe(context)?;
        KNOWN.write().unwrap_or_else(PoisonError::into_inner).push((context.ordinal(), chip));
        Ok(chip)
    }

    /// How many blocks with this much shared memory fit an SM.
    pub fn blocks_per_sm(&self, shared_bytes: usize) -> usize {
        let [alone, one_of_two] = self.shared_bytes;
        let reserved = alone - 2 * one_of_two;
        ((alone + reserved) / (shared_bytes + reserved)).max(1)
    }

    /// Programmatic dependent launch.
    pub fn has_pdl(&self) -> bool {
        self.compiled_for >= 90
    }

    /// Whether the `mma.sync` GEMM on E4M3 is compiled. Hopper has it so that it can be tested.
    pub fn has_fp8_mma(&self) -> bool {
        self.has_fast_fp8_mma() || self.compiled_for == 90
    }

    /// The datacenter chips from sm_90 on convert E4M3 to F16 for `mma.sync`, which gains nothing.
    pub fn has_fast_fp8_mma(&self) -> bool {
        self.compiled_for == 89 || self.compiled_for >= 120
    }

    fn probe(context: &CudaContext) -> Result<Self> {
        let attribute = |which| context.attribute(which).map(|value| value as usize).w();
        let per_sm =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        let reserved = attribute(Attribute::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?;
        let (mut compiled_for, mut has_wgmma) = (0, 0);
        let advice = "loading the kernels (was CUDA_COMPUTE_CAP set for this GPU?)";
        // SAFETY: it only writes its answer.
        ffi::check(advice, unsafe { abi::fp8_compiled_for(&mut compiled_for, &mut has_wgmma) })?;
        let mut chip = Self {
            sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            has_wgmma: has_wgmma != 0,
            compiled_for,
            shared_bytes: [per_sm - reserved, per_sm / 2 - reserved],
            clusters: Default::default(),
        };
        if chip.has_wgmma {
            let (device, bytes) = (context.ordinal() as i32, chip.shared_bytes[0] as i32);
            for (size, count) in SPLITS.into_iter().zip(&mut chip.clusters) {
                let mut found = 0;
                // SAFETY: it only writes its answer.
                let status =
                    unsafe { abi::fp8_cluster_capacity(device, size as i32, bytes, &mut found) };
                ffi::check("counting clusters", status)?;
                *count = found as usize;
            }
        }
        Ok(chip)
    }
}
