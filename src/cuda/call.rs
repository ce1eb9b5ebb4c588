//! One op's use of the device: its pointers, its scratch memory and its launches.

use super::abi::{self, Pointer};
use super::chip::Chip;
use super::ffi::{self, Launcher};
use super::graph::{self, Prologue, note_own_launches};
use super::storage::with_storage;
use crate::tensor::Operand;
use crate::variant::Tuning;
use candle_core::Result;
use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop, result,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Tensor, bail};
use std::sync::Arc;

/// Of scratch memory. A dry run's made-up addresses start here: aligned and not null, they make it
/// take the same branches as the real run.
const ALIGNMENT: usize = 256;

/// Applies `$body` to the `CudaSlice` in a storage of any dtype that the ops use.
macro_rules! with_slice {
    ($storage:expr, $slice:ident => $body:expr) => {
        match $storage {
            CudaStorageSlice::U8($slice) => Ok($body),
            CudaStorageSlice::U32($slice) => Ok($body),
            CudaStorageSlice::I32($slice) => Ok($body),
            CudaStorageSlice::F8E4M3($slice) => Ok($body),
            CudaStorageSlice::BF16($slice) => Ok($body),
            CudaStorageSlice::F16($slice) => Ok($body),
            CudaStorageSlice::F32($slice) => Ok($body),
            _ => Err(candle_core::Error::msg("a tensor has a dtype that no kernel takes")),
        }
    };
}

/// The address alone. Dropping the guard would mark the access as over before it has been queued.
fn address((pointer, guard): (Pointer, SyncOnDrop<'_>)) -> Pointer {
    std::mem::forget(guard);
    pointer
}

/// Device memory that kernels write: a result, or packed weights.
#[derive(Debug)]
pub(super) struct Buffer {
    storage: CudaStorage,
    pointer: Pointer,
}

impl Buffer {
    /// Uninitialized: the kernels must write all of it that anyone reads.
    pub fn new(device: &CudaDevice, dtype: DType, len: usize) -> Result<Self> {
        // SAFETY: every bit pattern is a value of each of these types.
        let mut slice = unsafe {
            match dtype {
                DType::U8 => CudaStorageSlice::U8(device.alloc(len)?),
                DType::U32 => CudaStorageSlice::U32(device.alloc(len)?),
                DType::I32 => CudaStorageSlice::I32(device.alloc(len)?),
                DType::F8E4M3 => CudaStorageSlice::F8E4M3(device.alloc(len)?),
                DType::BF16 => CudaStorageSlice::BF16(device.alloc(len)?),
                DType::F16 => CudaStorageSlice::F16(device.alloc(len)?),
                DType::F32 => CudaStorageSlice::F32(device.alloc(len)?),
                _ => bail!("no kernel writes {dtype:?}"),
            }
        };
        let stream = device.cuda_stream();
        let pointer = with_slice!(&mut slice, slice => address(slice.device_ptr_mut(&stream)))?;
        Ok(Self { storage: CudaStorage { slice, device: device.clone() }, pointer })
    }

    pub fn zeros(device: &CudaDevice, dtype: DType, len: usize) -> Result<Self> {
        let (buffer, stream) = (Self::new(device, dtype, len)?, device.cuda_stream());
        let bytes = len * dtype.size_in_bytes();
        // SAFETY: these bytes were allocated just now, on this stream.
        unsafe { result::memset_d8_async(buffer.pointer, 0, bytes, stream.cu_stream()) }.w()?;
        Ok(buffer)
    }

    pub fn pointer(&self) -> Pointer {
        self.pointer
    }

    /// Hands the result over once its kernels are queued, so that other streams wait for them.
    pub fn finish(mut self) -> Result<CudaStorage> {
        let stream = self.storage.device.cuda_stream();
        with_slice!(&mut self.storage.slice, slice => drop(slice.device_ptr_mut(&stream)))?;
        Ok(self.storage)
    }
}

pub(super) struct Call {
    pub chip: Chip,
    pub tuning: Tuning,
    stream: Arc<CudaStream>,
    /// `None` in the dry run.
    scratch: Option<Pointer>,
    scratch_bytes: usize,
    launches: usize,
    holds_next_launch: bool,
    inputs: Vec<Tensor>,
}

impl Call {
    /// Runs `body` twice. The first run is a dry run that launches nothing and adds up the scratch
    /// memory. That makes one allocation of it, which fails, if it does, before any kernel runs.
    pub fn run(device: &CudaDevice, body: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        let mut call = Self::new(&device.cuda_stream())?;
        body(&mut call)?;
        call.perform(device, body)
    }

    /// The same for a `body` that fills one new tensor, whose address it gets.
    pub fn produce(
        device: &CudaDevice,
        (dtype, len): (DType, usize),
        body: impl Fn(&mut Self, Pointer) -> Result<()>,
    ) -> Result<CudaStorage> {
        let mut call = Self::new(&device.cuda_stream())?;
        body(&mut call, ALIGNMENT as Pointer)?;
        let out = Buffer::new(device, dtype, len)?;
        call.perform(device, |call| body(call, out.pointer()))?;
        out.finish()
    }

    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread().w()?;
        let tuning = Tuning::current()?;
        Ok(Self {
            chip: Chip::of(stream.context(), &tuning)?,
            tuning,
            stream: stream.clone(),
            scratch: None,
            scratch_bytes: 0,
            launches: 0,
            holds_next_launch: false,
            inputs: Vec::new(),
        })
    }

    fn perform(
        mut self,
        device: &CudaDevice,
        body: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.launches = 0;
        let bytes = std::mem::take(&mut self.scratch_bytes);
        // SAFETY: any byte is a `u8`. The slice is freed in stream order, after the kernels.
        let allocate = || unsafe { device.alloc(bytes) };
        let scratch: Option<CudaSlice<u8>> = (bytes > 0).then(allocate).transpose()?;
        let start = |slice: &CudaSlice<u8>| address(slice.device_ptr(&self.stream));
        self.scratch = Some(scratch.as_ref().map_or(0, start));
        let outcome = body(&mut self);
        for input in std::mem::take(&mut self.inputs) {
            self.with_guard(&input, |(_, guard)| drop(guard))?;
        }
        outcome
    }

    fn is_dependent(&self) -> bool {
        self.chip.has_pdl() && self.tuning.dependent.unwrap_or(true)
    }

    fn with_guard<T>(
        &self,
        tensor: &Tensor,
        body: impl Fn((Pointer, SyncOnDrop<'_>)) -> T,
    ) -> Result<T> {
        with_storage(tensor, |storage, layout| {
            let offset = (layout.start_offset() * storage.dtype().size_in_bytes()) as Pointer;
            let (start, guard) =
                with_slice!(&storage.slice, slice => slice.device_ptr(&self.stream))?;
            Ok(body((start + offset, guard)))
        })
    }

    /// The address of the first element of a contiguous tensor.
    pub fn read(&mut self, tensor: &Tensor) -> Result<Pointer> {
        if self.scratch.is_some() && self.stream.context().is_managing_stream_synchronization() {
            self.inputs.push(tensor.clone());
        }
        self.with_guard(tensor, address)
    }

    /// The address of a tensor whose rows are contiguous, and the strides of its `N` other axes.
    pub fn read_rows<const N: usize>(&mut self, tensor: &Tensor) -> Result<(Pointer, [i64; N])> {
        let first_row = (0..N).try_fold(tensor.clone(), |rows, axis| rows.narrow(axis, 0, 1))?;
        // An axis of one element may have any stride, which must not pass for a misalignment.
        let stride = |axis: usize| if tensor.dims()[axis] > 1 { tensor.stride()[axis] } else { 0 };
        Ok((self.read(&first_row)?, std::array::from_fn(|axis| stride(axis) as i64)))
    }

    pub fn read_optional(&mut self, tensor: Option<&Tensor>) -> Result<Pointer> {
        tensor.map_or(Ok(0), |tensor| self.read(tensor))
    }

    /// An operand as a stack of matrices. One of a single axis is a row.
    pub fn source(&mut self, operand: &Operand) -> Result<abi::Source> {
        let mut dims = operand.dims().iter().rev().copied();
        let (cols, rows) = (dims.next().unwrap_or(1), dims.next().unwrap_or(1));
        let data = self.read(operand.elements())?;
        let plain = abi::Source::plain(data, operand.elements().dtype().into(), rows, cols);
        let Operand::Scaled(scaled) = operand else { return Ok(plain) };
        let (block_rows, block_cols) = ffi::block_of(scaled.format());
        Ok(abi::Source {
            scales: self.read(scaled.scales())?,
            global: self.read_optional(scaled.global_scale())?,
            dtype: scaled.format().element().into(),
            scale_type: scaled.format().scale_type().into(),
            block_rows,
            block_cols,
            shared_scale: (scaled.scales().rank() == 0).into(),
            shared_global: scaled.global_scale().is_some_and(|global| global.rank() == 0).into(),
            ..plain
        })
    }

    /// The row counts of matrices of `limit` rows.
    pub fn counts(&mut self, counts: &Tensor, limit: usize) -> Result<abi::Counts> {
        let is_signed = (counts.dtype() == DType::I32).into();
        Ok(abi::Counts { values: self.read(counts)?, is_signed, limit: limit as i32 })
    }

    /// Uninitialized memory, valid until the call ends.
    pub fn scratch(&mut self, bytes: usize) -> Pointer {
        let start = self.scratch.unwrap_or(ALIGNMENT as Pointer) + self.scratch_bytes as Pointer;
        self.scratch_bytes += bytes.next_multiple_of(ALIGNMENT);
        start
    }

    pub fn zeroed_scratch(&mut self, bytes: usize) -> Result<Pointer> {
        let start = self.scratch(bytes);
        if self.scratch.is_some() {
            // SAFETY: the dry run made room for these bytes.
            unsafe { result::memset_d8_async(start, 0, bytes, self.stream.cu_stream()) }.w()?;
        }
        Ok(start)
    }

    /// A number that grows with every launch.
    pub fn launches(&self) -> usize {
        self.launches
    }

    /// The next kernel starts only when all before it have ended: it gets no dependent launch.
    pub fn hold_next_launch(&mut self) {
        self.holds_next_launch = true;
    }

    /// # Safety
    ///
    /// Every pointer in `args` is null where the kernel allows that, or addresses as much live
    /// memory of this device as the sizes in `args` make the kernel touch.
    pub unsafe fn launch<Args>(&mut self, launcher: Launcher<Args>, args: &Args) -> Result<()> {
        self.launches += 1;
        let is_held = std::mem::take(&mut self.holds_next_launch);
        if self.scratch.is_none() {
            return Ok(());
        }
        let queue = abi::Queue {
            stream: self.stream.cu_stream(),
            device: self.stream.context().ordinal() as i32,
            dependent: (self.is_dependent() && !is_held).into(),
            limits: self.chip.limits(),
            checks_only: 0,
        };
        // SAFETY: the caller vouches for `args`, and `new` bound the stream's context.
        let launch = || unsafe { launcher(args, &queue) };
        let status = note_own_launches(&self.stream, queue.dependent != 0, launch);
        ffi::check(std::any::type_name::<Args>(), status)
    }

    /// In a graph, lets the next op run the kernel that was just launched as its own prologue.
    /// `make` gives its arguments, and every tensor that it reads and that may soon be freed.
    pub fn offer(&self, make: impl FnOnce() -> (Prologue, Vec<Tensor>)) {
        if self.scratch.is_some() && self.tuning.fuse.unwrap_or(true) {
            graph::offer(&self.stream, make);
        }
    }

    /// What the op before has offered, if that was the last work to be queued.
    pub fn offered(&self) -> Option<Prologue> {
        self.scratch.and_then(|_| graph::offered(&self.stream))
    }

    /// [`Self::launch`] for a kernel that also does what was [`Self::offered`].
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn launch_fused<Args>(
        &mut self,
        launcher: Launcher<Args>,
        args: &Args,
    ) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.launch(launcher, args) }.map(|()| graph::note_fusion(&self.stream))
    }

    /// In a graph, asks a product of one token to start beside the kernel that was just launched.
    pub fn invite_matvec(&self) {
        if self.scratch.is_some() {
            graph::invite_matvec(&self.stream);
        }
    }

    pub fn is_matvec_invited(&self) -> bool {
        self.scratch.is_some() && graph::is_matvec_invited(&self.stream)
    }

    /// For what is no launch. The dry run leaves it out.
    pub fn on_stream(&self, work: impl FnOnce(&CudaStream) -> Result<()>) -> Result<()> {
        if self.scratch.is_some() { work(&self.stream) } else { Ok(()) }
    }

    pub fn record(&self, event: &CudaEvent) -> Result<()> {
        self.on_stream(|stream| event.record(stream).w())
    }
}

impl abi::Source {
    pub(super) fn plain(data: Pointer, dtype: abi::Type, rows: usize, cols: usize) -> Self {
        Self { data, dtype, rows: rows as i64, cols: cols as i32, ..Self::default() }
    }
}

impl abi::Rows {
    /// `count` rows that are all in use, in one group.
    pub(super) fn all(count: usize) -> Self {
        Self { count: count as i64, per_group: count as i64, ..Self::default() }
    }

    pub(super) fn masked(groups: usize, counts: abi::Counts) -> Self {
        let per_group = i64::from(counts.limit);
        Self { count: groups as i64 * per_group, per_group, counts, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.count as usize
    }
}
