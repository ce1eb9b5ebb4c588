//! Contiguous CPU tensors as the slices that `cpu` works on, and its results as storage.

use crate::cpu::{self, Matrices, Values};
use crate::tensor::Operand;
use bytemuck::{Pod, cast_slice};
use candle_core::{CpuStorage, DType, Layout, Result, Storage, StorageRef, Tensor, bail};
use float8::F8E4M3;

/// Keeps a tensor's elements borrowed.
pub(super) struct Locked<'a>(StorageRef<'a>, &'a Layout);

impl<'a> Locked<'a> {
    pub(super) fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self(storage, layout)
    }

    /// The elements' bytes, as `T`.
    pub(super) fn slice<T: Pod>(&self) -> Result<&[T]> {
        let (Storage::Cpu(storage), Some((start, end))) = (&*self.0, self.1.contiguous_offsets())
        else {
            bail!("a CPU kernel got a tensor that is strided or on another device")
        };
        // An empty view may start past the end of its storage.
        let range = if start == end { 0..0 } else { start..end };
        Ok(match storage {
            CpuStorage::U8(all) | CpuStorage::F8E8M0(all) => cast_slice(&all[range]),
            CpuStorage::F8E4M3(all) => cast_slice(&all[range]),
            CpuStorage::F16(all) => cast_slice(&all[range]),
            CpuStorage::BF16(all) => cast_slice(&all[range]),
            CpuStorage::F32(all) => cast_slice(&all[range]),
            CpuStorage::U32(all) => cast_slice(&all[range]),
            CpuStorage::I32(all) => cast_slice(&all[range]),
            _ => bail!("a CPU kernel got a tensor of {:?}", self.0.dtype()),
        })
    }

    /// F32, F16 or BF16 elements as a stack of matrices.
    pub(super) fn matrices(&self) -> Result<Matrices<'_>> {
        let values = match self.0.dtype() {
            DType::F16 => Values::F16(self.slice()?),
            DType::BF16 => Values::Bf16(self.slice()?),
            _ => Values::F32(self.slice()?),
        };
        Ok(Matrices::new(self.1.dims(), values))
    }
}

/// Keeps all parts of an operand borrowed.
pub(super) struct LockedOperand<'a> {
    operand: &'a Operand,
    elements: Locked<'a>,
    scales: Option<Locked<'a>>,
    global_scale: Option<Locked<'a>>,
}

impl<'a> LockedOperand<'a> {
    pub(super) fn new(operand: &'a Operand) -> Self {
        let (scales, global_scale) = match operand {
            Operand::Plain(_) => (None, None),
            Operand::Scaled(x) => {
                (Some(Locked::new(x.scales())), x.global_scale().map(Locked::new))
            }
        };
        Self { operand, elements: Locked::new(operand.elements()), scales, global_scale }
    }

    pub(super) fn matrices(&self) -> Result<Matrices<'_>> {
        let Some((format, scales)) = self.operand.format().zip(self.scales.as_ref()) else {
            return self.elements.matrices();
        };
        let scaled = cpu::Scaled {
            format,
            codes: self.elements.slice()?,
            scales: scales.slice()?,
            global: self.global_scale.as_ref().map_or(Ok(&[1.][..]), Locked::slice)?,
        };
        Ok(Matrices::new(self.operand.dims(), Values::Scaled(scaled)))
    }
}

/// Calls `body` with the matrices of `operands`, fetched from their device if need be.
pub(super) fn with_matrices<T>(
    operands: &[Operand],
    body: impl FnOnce(&[Matrices]) -> T,
) -> Result<T> {
    let on_host = operands.iter().map(|operand| operand.to_device(&candle_core::Device::Cpu));
    let on_host = on_host.collect::<Result<Vec<_>>>()?;
    let locked: Vec<_> = on_host.iter().map(LockedOperand::new).collect();
    Ok(body(&locked.iter().map(LockedOperand::matrices).collect::<Result<Vec<_>>>()?))
}

/// Lends the bytes of a contiguous CPU tensor; candle has no bit cast.
pub(crate) fn with_bytes<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
    Ok(read(Locked::new(tensor).slice()?))
}

/// The elements of an optional F32 tensor.
pub(super) fn floats(tensor: Option<&Tensor>) -> Result<Option<Vec<f32>>> {
    tensor.map(|tensor| tensor.flatten_all()?.to_vec1()).transpose()
}

/// U32 or I32 counts, clamped to `0..=rows`.
pub(super) fn counts(counts: &Tensor, rows: usize) -> Result<Vec<usize>> {
    let is_signed = counts.dtype() == DType::I32;
    let clamp = |&count: &u32| match count.cast_signed() {
        ..0 if is_signed => 0,
        _ => rows.min(count as usize),
    };
    Ok(Locked::new(counts).slice()?.iter().map(clamp).collect())
}

/// `values`, rounded to `dtype`.
pub(super) fn float_storage(values: Vec<f32>, dtype: DType) -> CpuStorage {
    match dtype {
        DType::F16 => CpuStorage::F16(cpu::narrow(&values)),
        DType::BF16 => CpuStorage::BF16(cpu::narrow(&values)),
        _ => CpuStorage::F32(values),
    }
}

/// `bytes` as they are, under the name `U8` or `F8E4M3`.
pub(super) fn byte_storage(bytes: Vec<u8>, dtype: DType) -> CpuStorage {
    match dtype {
        DType::F8E4M3 => CpuStorage::F8E4M3(bytes.into_iter().map(F8E4M3::from_bits).collect()),
        _ => CpuStorage::U8(bytes),
    }
}
