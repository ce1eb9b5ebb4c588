//! A layer's experts in host memory, in the tiles that the GEMMs read.

use super::host::HostMemory;
use crate::cpu::{ExpertJob, GpuTiles};
use crate::cuda::abi::{self, PANEL_ROWS, Pointer, TileFormat};
use crate::cuda::call::Call;
use crate::cuda::mlp::Mlp;
use crate::cuda::product::Product;
use crate::cuda::side_stream::download;
use crate::cuda::tokens::InputQuantizer;
use crate::cuda::weights::Weights;
use crate::format::{Format, FusedActivation, InputRounding};
use crate::tensor::WeightStack;
use bytemuck::cast_slice;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result};
use candle_core::{CudaDevice, Device, Result, Tensor};
use half::bf16;
use std::ops::Range;

/// An expert's arrays: the codes of its two GEMMs, their scales, their row scales and their biases.
pub(super) const ARRAYS: usize = 8;
/// The first ones are the codes, which are nearly all of the bytes.
pub(super) const CODE_ARRAYS: usize = 2;

#[derive(Debug)]
pub(crate) struct HostExperts {
    /// Each expert's arrays, one after the other.
    pub(super) memory: HostMemory,
    pub(super) array_bytes: [usize; ARRAYS],
    pub(super) routed: usize,
    /// The parts of a shared expert, which follow the routed ones and are always on the GPU.
    pub(super) shared: usize,
    pub(super) name: String,
    activation: FusedActivation,
    products: [HostProduct; 2],
}

/// What all experts have in common in one GEMM.
#[derive(Debug)]
struct HostProduct {
    /// Without addresses.
    tiles: abi::Weights,
    cols: usize,
    rounding: InputRounding,
    /// A U32 on the GPU.
    has_extreme_scales: Tensor,
}

impl HostExperts {
    /// Packs one expert at a time on the GPU, so that loading takes next to none of its memory.
    pub fn pack(
        device: &CudaDevice,
        stacks: [&WeightStack; 2],
        activation: FusedActivation,
        (name, shared): (&str, usize),
        may_pin: bool,
    ) -> Result<Self> {
        let (stream, count) = (device.cuda_stream(), stacks[1].weights.len());
        let pack = |expert| {
            let [gate_up, down] = stacks.map(|stack| one_of(stack, expert, count));
            Mlp::new(device, &gate_up?, &down?, activation)
        };
        let mut mlp = pack(0)?;
        let array_bytes = arrays_of(&mlp)?.map(|(_, bytes)| bytes);
        let mut memory = HostMemory::zeros(stream.context(), count * stride(array_bytes), may_pin)?;
        if may_pin && memory.mapped.is_none() {
            tracing::warn!("{name}: host memory cannot be pinned, so steps are slower");
        }
        let mut is_extreme = [0u32; 2];
        for (expert, mut rest) in memory.bytes.chunks_mut(stride(array_bytes)).enumerate() {
            if expert > 0 {
                mlp = pack(expert)?;
            }
            for (array, bytes) in arrays_of(&mlp)?.into_iter().filter(|&(_, bytes)| bytes > 0) {
                let to;
                (to, rest) = rest.split_at_mut(bytes);
                // SAFETY: `mlp` holds the array, and the downloads below wait for this copy too.
                unsafe { result::memcpy_dtoh_async(to, array, stream.cu_stream()) }.w()?;
            }
            for (product, any) in [&mlp.gate_up, &mlp.down].into_iter().zip(&mut is_extreme) {
                let mut flag = [0u32];
                // SAFETY: `mlp` holds the flag.
                unsafe {
                    download(&stream, product.weights.tiles().has_extreme_scales, &mut flag)
                }?;
                *any |= flag[0];
            }
        }
        let product = |index: usize, product: &Product| -> Result<_> {
            Ok(HostProduct {
                tiles: *product.weights.tiles(),
                cols: product.weights.cols(),
                rounding: stacks[index].input.clone(),
                has_extreme_scales: Tensor::new(is_extreme[index], &Device::Cuda(device.clone()))?,
            })
        };
        let products = [product(0, &mlp.gate_up)?, product(1, &mlp.down)?];
        let (routed, name) = (count - shared, name.into());
        Ok(Self { memory, array_bytes, routed, shared, name, activation, products })
    }

    /// Of all experts.
    pub fn bytes(&self) -> usize {
        self.memory.bytes.len()
    }

    pub(super) fn expert_bytes(&self) -> usize {
        self.array_bytes.iter().sum()
    }

    pub(super) fn stride(&self) -> usize {
        stride(self.array_bytes)
    }

    /// Where an array lies in each expert's memory.
    pub(super) fn offset(&self, array: usize) -> usize {
        self.array_bytes[..array].iter().sum()
    }

    /// The layer's GEMMs over `slots`, which are U8 and begin with the layer's first slot. Their
    /// weights change from call to call, so they are never folded.
    pub(super) fn mlp_over(&self, device: &CudaDevice, slots: &[Tensor; ARRAYS]) -> Result<Mlp> {
        let experts = self.routed + self.shared;
        let product = |index: usize| -> Result<_> {
            let (own, mut call) = (&self.products[index], Call::new(&device.cuda_stream())?);
            let tiles = abi::Weights {
                codes: call.read(&slots[index])?,
                scales: call.read(&slots[2 + index])?,
                row_scales: call.read(&slots[4 + index])?,
                has_extreme_scales: call.read(&own.has_extreme_scales)?,
                ..own.tiles
            };
            Ok(Product {
                last_partition: Default::default(),
                weights: Weights::borrowed(tiles, own.cols),
                quantizer: InputQuantizer::new(own.rounding.clone(), experts, device)?,
                fold: None,
                bias: (self.array_bytes[6 + index] > 0).then(|| slots[6 + index].clone()),
            })
        };
        let (device, activation) = (device.clone(), self.activation);
        Ok(Mlp {
            device,
            experts,
            activation,
            gate_up: product(0)?,
            down: product(1)?,
            last_choice: Default::default(),
            last_epilogue: Default::default(),
        })
    }

    pub(super) fn hidden(&self) -> usize {
        self.products[0].cols
    }

    /// What the CPU needs to compute an expert. `None` if it has no kernel for these tiles.
    pub(super) fn cpu_job<'a>(
        &'a self,
        expert: usize,
        (token, factor): (&'a [bf16], f32),
        out: &'a mut [bf16],
    ) -> Option<ExpertJob<'a>> {
        let product = |index: usize| {
            let abi::Weights { format, k_tiles, .. } = self.products[index].tiles;
            let format = match format {
                TileFormat::Fp8 => Format::Fp8Channel,
                TileFormat::Fp8Block => Format::FP8_BLOCK,
                TileFormat::Mxfp8 => Format::Mxfp8,
                TileFormat::Nvfp4 => Format::Nvfp4,
                TileFormat::Mxfp4 => Format::Mxfp4,
                TileFormat::Bf16 | TileFormat::Fp8Fine | TileFormat::F16 | TileFormat::F32 => {
                    return None;
                }
            };
            let [codes, scales, row_scales, biases] =
                [0, 2, 4, 6].map(|array| self.array(expert, array + index));
            let (k_tiles, row_scales) = (k_tiles as usize, cast_slice(row_scales));
            Some((GpuTiles { format, k_tiles, codes, scales, row_scales }, cast_slice(biases)))
        };
        let (products, activation) = ([product(0)?, product(1)?], self.activation);
        Some(ExpertJob { products, activation, width: self.products[1].cols, token, factor, out })
    }

    fn array(&self, expert: usize, array: usize) -> &[u8] {
        &self.memory.bytes[expert * self.stride() + self.offset(array)..][..self.array_bytes[array]]
    }

    /// Queues copies of some `arrays` of an expert into a slot.
    ///
    /// # Safety
    ///
    /// Each of `slots` is an array's address in the first slot, and has room for `slot`. Both ends
    /// live until the copies are done.
    pub(super) unsafe fn upload(
        &self,
        stream: &CudaStream,
        slots: &[Pointer; ARRAYS],
        arrays: Range<usize>,
        (expert, slot): (usize, usize),
    ) -> Result<()> {
        for array in arrays.filter(|&array| self.array_bytes[array] > 0) {
            let from = self.array(expert, array);
            let to = slots[array] + (slot * from.len()) as Pointer;
            // SAFETY: the caller vouches for it.
            unsafe { result::memcpy_htod_async(to, from, stream.cu_stream()) }.w()?;
        }
        Ok(())
    }
}

/// The bus carries whole lines best, so each expert begins one.
fn stride(array_bytes: [usize; ARRAYS]) -> usize {
    array_bytes.iter().sum::<usize>().next_multiple_of(256)
}

/// One of the `count` experts in `stack`.
fn one_of(stack: &WeightStack, expert: usize, count: usize) -> Result<WeightStack> {
    let parts = stack.weights.len() / count;
    let bias =
        stack.bias.as_ref().map(|bias| bias.reshape((count, ()))?.get(expert)).transpose()?;
    let weights = stack.weights[expert * parts..][..parts].to_vec();
    Ok(WeightStack { weights, bias, input: InputRounding::Never })
}

/// The address and the bytes of each array of a single expert.
fn arrays_of(mlp: &Mlp) -> Result<[(Pointer, usize); ARRAYS]> {
    let mut call = Call::new(&mlp.device.cuda_stream())?;
    let mut of_product = |Product { weights, bias, .. }: &Product| -> Result<_> {
        let (tiles, (code_bytes, scale_bytes)) = (weights.tiles(), weights.group_bytes());
        let row_bytes = size_of::<f32>() * PANEL_ROWS * tiles.panels as usize;
        Ok([
            (tiles.codes, code_bytes),
            (tiles.scales, scale_bytes),
            (tiles.row_scales, row_bytes),
            (call.read_optional(bias.as_ref())?, if bias.is_some() { row_bytes } else { 0 }),
        ])
    };
    let products = [of_product(&mlp.gate_up)?, of_product(&mlp.down)?];
    Ok(std::array::from_fn(|array| products[array % 2][array / 2]))
}
