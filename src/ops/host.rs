//! Contiguous CPU tensors as the slices that `cpu` works on, and its results as storage.

use crate::cpu::{self, Matrices, Values};
use crate::tensor::{Operand, WeightStack};
use bytemuck::{Pod, cast_slice};
use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, StorageRef, Tensor, bail,
};
use float8::F8E4M3;
use std::cell::RefCell;
use std::ops::Range;

/// Keeps a tensor's elements borrowed.
pub(super) struct Locked<'a>(Lock<'a>, &'a Layout);

enum Lock<'a> {
    Own(StorageRef<'a>),
    HeldByTheOp(&'a CpuStorage),
}

impl<'a> Locked<'a> {
    /// Not for a storage that this thread has locked already, as an op has its inputs': a second
    /// lock deadlocks if a writer is waiting.
    pub(super) fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self(Lock::Own(storage), layout)
    }

    /// [`Self::new`] for tensors that may share a storage, as the experts of one stack do.
    fn all(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<Self> {
        let lock_of = |tensor: &'a Tensor| {
            (StorageRef::rwlock(&tensor.storage_and_layout().0), tensor.layout())
        };
        let locks: Vec<_> = tensors.map(lock_of).collect();
        locks
            .into_iter()
            .map(|(lock, layout)| Self(Lock::Own(lock.read_recursive()), layout))
            .collect()
    }

    /// An input of the running op.
    pub(super) fn input(storage: &'a CpuStorage, layout: &'a Layout) -> Self {
        Self(Lock::HeldByTheOp(storage), layout)
    }

    fn storage(&self) -> Result<&CpuStorage> {
        match &self.0 {
            Lock::HeldByTheOp(storage) => Ok(storage),
            Lock::Own(guard) => match &**guard {
                Storage::Cpu(storage) => Ok(storage),
                _ => bail!("a CPU kernel got a tensor that is on another device"),
            },
        }
    }

    /// The elements' bytes, as `T`.
    pub(super) fn slice<T: Pod>(&self) -> Result<&[T]> {
        self.part(self.range()?)
    }

    fn range(&self) -> Result<Range<usize>> {
        let Some((start, end)) = self.1.contiguous_offsets() else {
            bail!("a CPU kernel got a tensor that is strided")
        };
        // An empty view may start past the end of its storage.
        Ok(if start == end { 0..0 } else { start..end })
    }

    fn part<T: Pod>(&self, range: Range<usize>) -> Result<&[T]> {
        let storage = self.storage()?;
        Ok(match storage {
            CpuStorage::U8(all) | CpuStorage::F8E8M0(all) => cast_slice(&all[range]),
            CpuStorage::F8E4M3(all) => cast_slice(&all[range]),
            CpuStorage::F16(all) => cast_slice(&all[range]),
            CpuStorage::BF16(all) => cast_slice(&all[range]),
            CpuStorage::F32(all) => cast_slice(&all[range]),
            CpuStorage::U32(all) => cast_slice(&all[range]),
            CpuStorage::I32(all) => cast_slice(&all[range]),
            _ => bail!("a CPU kernel got a tensor of {:?}", storage.dtype()),
        })
    }

    /// F32, F16 or BF16 elements as a stack of matrices.
    pub(super) fn matrices(&self) -> Result<Matrices<'_>> {
        Ok(Matrices::new(self.1.dims(), self.floats(self.range()?)?))
    }

    /// A matrix of one or more contiguous rows, which may be columns of a wider one. The result's
    /// rows are as wide as their stride, so only their starts may be read.
    pub(super) fn spaced_rows(&self) -> Result<Matrices<'_>> {
        let ((rows, cols), start, stride) =
            (self.1.shape().dims2()?, self.1.start_offset(), self.1.stride()[0]);
        Ok(Matrices::new(&[rows, stride], self.floats(start..start + (rows - 1) * stride + cols)?))
    }

    fn floats(&self, range: Range<usize>) -> Result<Values<'_>> {
        Ok(match self.storage()?.dtype() {
            DType::F16 => Values::F16(self.part(range)?),
            DType::BF16 => Values::Bf16(self.part(range)?),
            _ => Values::F32(self.part(range)?),
        })
    }
}

/// Calls `body` with `operand`, whose elements are the input `storage` of the running op.
pub(super) fn with_input<T>(
    operand: &Operand,
    storage: &CpuStorage,
    layout: &Layout,
    body: impl FnOnce(&Matrices) -> T,
) -> Result<T> {
    let (elements, scales) = (Locked::input(storage, layout), scales_of(operand)?);
    Ok(body(&matrices(operand, &elements, &scales)?))
}

/// Packs `stack`, from any device, as `count` matrices.
pub(super) fn linear(stack: WeightStack, count: usize) -> Result<cpu::Linear> {
    let on_host = stack.weights.iter().map(|weight| weight.to_device(&Device::Cpu));
    let on_host = on_host.collect::<Result<Vec<_>>>()?;
    let scales = on_host.iter().map(scales_of).collect::<Result<Vec<_>>>()?;
    let locked = Locked::all(on_host.iter().map(Operand::elements));
    let parts = on_host.iter().zip(&locked).zip(&scales);
    let parts = parts.map(|((weight, elements), scales)| matrices(weight, elements, scales));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    Ok(cpu::Linear::new(&parts, count, floats(stack.bias.as_ref())?, stack.input))
}

/// The bytes of the block scales, and the global ones. They are copied because they may lie in the
/// storage of the codes, which is locked.
fn scales_of(operand: &Operand) -> Result<(Vec<u8>, Vec<f32>)> {
    let Operand::Scaled(x) = operand else { return Ok(Default::default()) };
    let blocks = with_bytes(&x.scales().force_contiguous()?, <[u8]>::to_vec)?;
    Ok((blocks, floats(x.global_scale())?.unwrap_or(vec![1.])))
}

fn matrices<'a>(
    operand: &Operand,
    elements: &'a Locked,
    (scales, global): &'a (Vec<u8>, Vec<f32>),
) -> Result<Matrices<'a>> {
    let Some(format) = operand.format() else { return elements.matrices() };
    let scaled = cpu::Scaled { format, codes: elements.slice()?, scales, global };
    Ok(Matrices::new(operand.dims(), Values::Scaled(scaled)))
}

/// Lends the bytes of a contiguous CPU tensor; candle has no bit cast.
pub(crate) fn with_bytes<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
    Ok(read(Locked::new(tensor).slice()?))
}

/// The elements of an optional F32 tensor.
pub(super) fn floats(tensor: Option<&Tensor>) -> Result<Option<Vec<f32>>> {
    tensor.map(|tensor| tensor.flatten_all()?.to_vec1()).transpose()
}

/// The elements of a float tensor.
pub(super) fn widened(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(cpu::dequantize(&Locked::new(&tensor.contiguous()?).matrices()?))
}

/// Lends all of an F32 tensor's storage for writing, which candle does only for an op.
pub(super) fn with_f32_mut(tensor: &Tensor, body: impl FnMut(&mut [f32])) -> Result<()> {
    struct Lend<Body>(RefCell<Body>);

    impl<Body: FnMut(&mut [f32])> InplaceOp1 for Lend<Body> {
        fn name(&self) -> &'static str {
            "candle-fp8 state"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            let CpuStorage::F32(all) = storage else { bail!("a state is not F32") };
            self.0.borrow_mut()(all);
            Ok(())
        }
    }
    tensor.inplace_op1(&Lend(body.into()))
}

/// The bits of a U32 or I32 tensor.
pub(super) fn words(tensor: &Tensor) -> Result<Vec<u32>> {
    Ok(Locked::new(&tensor.force_contiguous()?).slice()?.to_vec())
}

/// U32 or I32 counts, clamped to `0..=rows`.
pub(super) fn counts(counts: &Tensor, rows: usize) -> Result<Vec<usize>> {
    let is_signed = counts.dtype() == DType::I32;
    let clamp = |&count: &u32| match count.cast_signed() {
        ..0 if is_signed => 0,
        _ => rows.min(count as usize),
    };
    Ok(words(counts)?.iter().map(clamp).collect())
}

/// `values`, rounded to `dtype`.
pub(super) fn float_storage(values: Vec<f32>, dtype: DType) -> CpuStorage {
    match dtype {
        DType::F16 => CpuStorage::F16(cpu::narrow(&values)),
        DType::BF16 => CpuStorage::BF16(cpu::narrow(&values)),
        _ => CpuStorage::F32(values),
    }
}

/// All of a storage, for an op that writes in place.
pub(super) fn floats_mut(storage: &mut CpuStorage) -> Result<cpu::FloatsMut<'_>> {
    Ok(match storage {
        CpuStorage::F32(all) => cpu::FloatsMut::F32(all),
        CpuStorage::F16(all) => cpu::FloatsMut::F16(all),
        CpuStorage::BF16(all) => cpu::FloatsMut::Bf16(all),
        _ => bail!("a CPU kernel got a tensor that does not hold floats"),
    })
}

/// `bytes` as they are, under the name `U8` or `F8E4M3`.
pub(super) fn byte_storage(bytes: Vec<u8>, dtype: DType) -> CpuStorage {
    match dtype {
        DType::F8E4M3 => CpuStorage::F8E4M3(bytes.into_iter().map(F8E4M3::from_bits).collect()),
        _ => CpuStorage::U8(bytes),
    }
}
