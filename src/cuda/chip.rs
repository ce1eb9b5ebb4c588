//! The description of a device, by which kernels are chosen and launches are checked.

use super::{abi, ffi};
use crate::variant::Tuning;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute as Attribute;
use candle_core::{Result, bail};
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
    pub l2_bytes: usize,
    /// The bandwidth of its memory, over the clock of an SM.
    pub bytes_per_cycle: f32,
    /// The BF16 multiply-adds of one SM's tensor cores, with F32 sums.
    pub products_per_cycle: usize,
}

impl Chip {
    #[cfg(test)]
    pub const H100: Self = Self {
        sms: 132,
        has_wgmma: true,
        compiled_for: 90,
        shared_bytes: [227 * 1024, 113 * 1024],
        clusters: [66, 39, 30, 15],
        l2_bytes: 50 << 20,
        bytes_per_cycle: 1690.,
        products_per_cycle: 2048,
    };

    /// What `chip=` may name: an A100, and an RTX 3090, 4090 and 5090.
    pub const OTHERS: [Self; 4] = [
        Self::without_wgmma(80, 108, 164, 40, 1100.),
        Self::without_wgmma(86, 82, 100, 6, 550.),
        Self::without_wgmma(89, 128, 100, 72, 400.),
        Self::without_wgmma(120, 170, 100, 96, 740.),
    ];

    const fn without_wgmma(
        compiled_for: i32,
        sms: usize,
        kib_per_sm: usize,
        l2_mib: usize,
        bytes_per_cycle: f32,
    ) -> Self {
        // The driver reserves 1 KiB for each block.
        let shared_bytes = [(kib_per_sm - 1) * 1024, (kib_per_sm / 2 - 1) * 1024];
        Self {
            sms,
            has_wgmma: false,
            compiled_for,
            shared_bytes,
            clusters: [0; SPLITS.len()],
            l2_bytes: l2_mib << 20,
            bytes_per_cycle,
            products_per_cycle: Self::products_of(compiled_for),
        }
    }

    /// No attribute tells this. It is the rate of the instruction that the kernels use there.
    const fn products_of(capability: i32) -> usize {
        match capability {
            90 => 2048,
            80 | 100..120 => 1024,
            _ => 256,
        }
    }

    /// The device, or the chip that `tuning` has it stand in for. `context` is bound to this thread.
    pub fn of(context: &CudaContext, tuning: &Tuning) -> Result<Self> {
        let own = Self::own(context)?;
        tuning.chip.map_or(Ok(own), |capability| own.stand_in_for(capability))
    }

    fn stand_in_for(&self, capability: usize) -> Result<Self> {
        let is_possible = |other: &Self| {
            other.compiled_for as usize == capability
                && self.shared_bytes[0] >= other.shared_bytes[0]
                && self.has_pdl() >= other.has_pdl()
                && self.has_fp8_mma() >= other.has_fp8_mma()
        };
        let Some(other) = Self::OTHERS.into_iter().find(is_possible) else {
            bail!(
                "`chip={capability}` in CANDLE_FP8_KERNEL asks for more than this GPU has with \
                 kernels for sm_{}; expected a Hopper, and a build for it",
                self.compiled_for
            )
        };
        Ok(other)
    }

    fn own(context: &CudaContext) -> Result<Self> {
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

    pub fn limits(&self) -> abi::ChipLimits {
        abi::ChipLimits {
            shared_bytes: self.shared_bytes[0] as u32,
            cluster_blocks: if self.compiled_for >= 90 { 8 } else { 1 },
            has_pdl: self.has_pdl().into(),
        }
    }

    /// How many blocks with this much shared memory fit an SM.
    pub fn blocks_per_sm(&self, shared_bytes: usize) -> usize {
        let [alone, one_of_two] = self.shared_bytes;
        let reserved = alone - 2 * one_of_two;
        ((alone + reserved) / (shared_bytes + reserved)).max(1)
    }

    pub fn uses_wgmma(&self, tuning: &Tuning) -> bool {
        self.has_wgmma && !tuning.portable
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
        // Memory moves data on both edges of its clock. A chip that shares the host's may report none.
        let bytes_a_tick =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?.max(128) / 4;
        let clock = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?.max(1);
        let memory_clock =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?.max(clock / 2);
        let mut chip = Self {
            sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            has_wgmma: has_wgmma != 0,
            compiled_for,
            shared_bytes: [per_sm - reserved, per_sm / 2 - reserved],
            clusters: Default::default(),
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            bytes_per_cycle: (bytes_a_tick * memory_clock) as f32 / clock as f32,
            products_per_cycle: Self::products_of(compiled_for),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chip_stands_in_only_for_what_it_can_run() {
        let possible = |chip: Chip| [80, 86, 89, 120].map(|other| chip.stand_in_for(other).is_ok());
        assert_eq!(possible(Chip::H100), [true; 4]);
        let [a100, _, rtx_4090, _] = Chip::OTHERS;
        assert_eq!(possible(a100), [true, true, false, false]);
        assert_eq!(possible(rtx_4090), [false, true, true, false]);
        assert_eq!(rtx_4090.limits().shared_bytes, 101_376);
    }
}
