//! Tensors as they are stored, on the CPU, from any `VarBuilder`.

pub(super) mod infer_dtype;
pub(super) mod submatrix;

use super::config::QuantConfig;
use super::read_log::ReadLog;
use crate::error::about;
use crate::ops::with_bytes;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_nn::VarBuilder;
use safetensors::Dtype;
use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use submatrix::{Request, Submatrix};

const NEEDS_OWN_BACKEND: &str =
    "a stock VarBuilder cannot read the dtype I8; expected the one from `Checkpoint::var_builder`";

/// A `VarBuilder` and what is known about its checkpoint. Tensors go by their full names.
#[derive(Clone)]
pub(crate) struct Reader<'a> {
    pub(crate) quant: QuantConfig,
    /// The dtype that the caller wants plain weights in.
    pub(crate) dtype: DType,
    /// The caller applies the adapters of the weights that it reads.
    pub(super) takes_adapters: bool,
    pub(super) log: Arc<ReadLog>,
    /// The largest magnitude of each matrix of a tensor, once quantizing on load has needed it.
    pub(super) magnitudes: Arc<Mutex<HashMap<String, Vec<f32>>>>,
    root: VarBuilder<'a>,
    prefix: String,
}

/// What a tensor should be, which decides how to read it when its stored dtype is unknown.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// FP8 that was simply cast is widened.
    Values,
    /// The weight of a layer that has no scale. E4M3 stays as it is.
    UnscaledWeight,
    /// The codes of a weight of so many elements.
    Codes {
        elements: usize,
        is_packed: bool,
    },
    Scales,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(quant: &QuantConfig, vb: &VarBuilder<'a>) -> Self {
        let root = vb.root().set_device(Device::Cpu);
        let log = quant.read_log.clone().unwrap_or_default();
        let quant = QuantConfig { read_log: Some(log.clone()), ..quant.clone() };
        Self {
            quant,
            log,
            magnitudes: Arc::default(),
            dtype: vb.dtype(),
            takes_adapters: false,
            root,
            prefix: vb.prefix(),
        }
    }

    /// For a caller that applies each weight's `target`. Any other is refused a layer that the
    /// checkpoint's own adapter changes.
    pub(crate) fn taking_adapters(&self) -> Self {
        Self { takes_adapters: true, ..self.clone() }
    }

    /// For routers, which are neither quantized on load nor narrowed to the model's dtype.
    pub(crate) fn exact(&self) -> Self {
        let quant = self.quant.clone().with_quantize_on_load(None);
        Self { quant, dtype: DType::F32, ..self.clone() }
    }

    /// The full name of `name` under the `VarBuilder`'s prefix.
    pub(crate) fn path(&self, name: &str) -> String {
        let dot = if self.prefix.is_empty() || name.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.prefix)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.root.contains_tensor(name) && !self.quant.folder.leftovers.contains(name)
    }

    /// Whether `name` is in the crate's own backend, under that very name.
    fn is_mapped(&self, name: &str) -> bool {
        self.root.contains_tensor(&Request::Header.name(name))
    }

    /// The JSON that the headers hold for this weight of ComfyUI's. The backend is asked first,
    /// since a `VarBuilder` may rename.
    pub(crate) fn description(&self, weight: &str) -> Result<Option<Vec<u8>>> {
        if !self.is_mapped(weight) {
            let json = self.quant.folder.comfy.by_weight.get(weight);
            return Ok(json.map(|json| json.to_string().into_bytes()));
        }
        let name = Request::Description.name(weight);
        let read = || self.root.get_unchecked_dtype(&name, DType::U8)?.to_vec1();
        self.root.contains_tensor(&name).then(read).transpose()
    }

    /// [`Self::contains`], except where the crate's backend only serves `weight_packed` as `weight`.
    pub(crate) fn stores(&self, name: &str) -> bool {
        self.contains(name) && (self.is_mapped(name) || !self.is_mapped(&format!("{name}_packed")))
    }

    /// Whether `name` is stored and has no elements. Without its header, this reads the tensor.
    pub(crate) fn is_empty(&self, name: &str) -> bool {
        match self.quant.folder.headers.get(name) {
            Some(header) => header.bytes.is_empty(),
            None => self.root.get_unchecked(name).is_ok_and(|tensor| tensor.elem_count() == 0),
        }
    }

    /// A whole tensor in F32, as `[size]`. It may be stored as `[1, size]`.
    pub(crate) fn vector(&self, name: &str, size: usize) -> Result<Tensor> {
        let stored = self.open(name, Role::Values)?;
        if stored.dims != [1, size] {
            stored.require_dims(&[size])?;
        }
        stored.require_float()?;
        stored.whole()?.to_dtype(DType::F32)?.flatten_all()
    }

    pub(crate) fn open(&self, name: &str, role: Role) -> Result<Stored<'a>> {
        if !self.stores(name) {
            bail!("{name}: the checkpoint has no such tensor")
        }
        self.mark_read(name);
        self.open_existing(name, role).map_err(|error| about(name, error))
    }

    pub(crate) fn mark_read(&self, name: &str) {
        if !self.quant.folder.headers.contains_key(name) {
            self.log.is_renamed.store(true, Ordering::Relaxed);
        }
        self.log.names().insert(name.to_owned());
    }

    /// Opens a stored tensor of values for another layer's sake, so that it still counts as unread.
    pub(crate) fn peek(&self, name: &str) -> Result<Stored<'a>> {
        self.open_existing(name, Role::Values).map_err(|error| about(name, error))
    }

    fn open_existing(&self, name: &str, role: Role) -> Result<Stored<'a>> {
        let stored = self.open_as_stored(name, role)?;
        match (role, self.quant.is_cast()) {
            (Role::Values, true) if stored.dtype == DType::F8E4M3 => {
                Stored::loaded(name, stored.whole()?.to_dtype(DType::F16)?)
            }
            (Role::Values | Role::UnscaledWeight, false) if stored.is_e5m2 => bail!(
                "the dtype is E5M2 and there is no scale; expected one, unless the headers show \
                 a checkpoint with no scheme and no scales"
            ),
            _ => Ok(stored),
        }
    }

    fn open_as_stored(&self, name: &str, role: Role) -> Result<Stored<'a>> {
        let get =
            |name: &str, dtype| self.root.get_unchecked_dtype(name, dtype)?.to_device(&Device::Cpu);
        let header = self.quant.folder.headers.get(name);
        if let Some(header) = header.filter(|header| header.dtype == Dtype::I8) {
            if !matches!(role, Role::Codes { elements, .. } if elements == 2 * header.bytes.len()) {
                bail!(
                    "the dtype is I8 and the shape {:?}; expected I8 only for packed FP4",
                    header.dims
                )
            }
            if !self.is_mapped(name) {
                bail!("{NEEDS_OWN_BACKEND}")
            }
        }
        if self.is_mapped(name) {
            let header = get(&Request::Header.name(name), DType::U8)?;
            let (dims, dtype) = (header.dims().to_vec(), header.dtype());
            let data = Data::Mapped(self.root.clone());
            let is_e5m2 = self.root.contains_tensor(&Request::E5m2.name(name));
            return Ok(Stored {
                name: name.into(),
                dims,
                dtype,
                is_inferred: false,
                is_e5m2,
                data,
            });
        }
        let known = header.map(|header| candle_dtype(header.dtype)).transpose()?;
        // A stock `VarBuilder` cannot read E5M2, and serves whichever copy is in its last file.
        let is_e5m2 = header.is_some_and(|header| header.dtype == Dtype::F8_E5M2);
        if let Some(header) = header.filter(|header| is_e5m2 || !header.stale_copies.is_empty()) {
            let bytes = self.quant.folder.read_bytes(header)?;
            let tensor = from_stored_bytes(&bytes, header.dtype, &header.dims)?;
            return Ok(Stored { is_e5m2, ..Stored::loaded(name, tensor)? });
        }
        let explain = |error: Error| match error {
            Error::UnsupportedSafeTensorDtype(Dtype::I8) => Error::msg(NEEDS_OWN_BACKEND),
            Error::UnsupportedSafeTensorDtype(Dtype::F8_E5M2) => Error::msg(
                "a stock VarBuilder cannot read E5M2; expected `Checkpoint` or `QuantConfig::from_dir`",
            ),
            error => error,
        };
        let get = |dtype| get(name, dtype).map_err(explain);
        let tensor = match (known, role) {
            (Some(dtype), _) => get(dtype)?,
            (None, Role::Values | Role::UnscaledWeight) => {
                infer_dtype::values(&get, self.quant.is_quantized())?
            }
            (None, Role::Codes { elements, is_packed }) => {
                infer_dtype::codes(&get, elements, is_packed, self.quant.scheme.is_uncompressed)?
            }
            (None, Role::Scales) => infer_dtype::scales(&get)?,
        };
        let is_inferred = known.is_none() && tensor.dtype() == DType::F32;
        Ok(Stored { is_inferred, ..Stored::loaded(name, tensor)? })
    }
}

/// Refuses the dtypes that candle cannot read, by name. I8 holds packed FP4, so it counts as U8.
/// E5M2 is read as F16.
pub(crate) fn candle_dtype(dtype: Dtype) -> Result<DType> {
    match DType::try_from(dtype) {
        _ if dtype == Dtype::I8 => Ok(DType::U8),
        _ if dtype == Dtype::F8_E5M2 => Ok(DType::F16),
        Ok(DType::F4 | DType::F6E2M3 | DType::F6E3M2) | Err(_) => {
            bail!(
                "the dtype {dtype:?} is not supported; expected E4M3, E5M2, FP4 packed in U8, BF16, F16 or F32"
            )
        }
        supported => supported,
    }
}

/// Stored bytes as a tensor of [`candle_dtype`], or of U8 for E8M0.
pub(crate) fn from_stored_bytes(bytes: &[u8], dtype: Dtype, dims: &[usize]) -> Result<Tensor> {
    let dtype = match dtype {
        Dtype::F8_E5M2 => {
            // E5M2 is the high byte of an F16.
            let widened = bytes.iter().map(|&byte| half::f16::from_bits(u16::from(byte) << 8));
            return Tensor::from_vec(widened.collect(), dims, &Device::Cpu);
        }
        Dtype::F8_E8M0 => DType::U8,
        dtype => candle_dtype(dtype)?,
    };
    Tensor::from_raw_buffer(bytes, dtype, dims, &Device::Cpu)
}

/// A tensor whose dtype and shape are known, and whose data may still be on disk. E8M0 counts as U8.
#[derive(Clone)]
pub(crate) struct Stored<'a> {
    pub name: String,
    pub dims: Vec<usize>,
    pub dtype: DType,
    /// The values are exact, but the checkpoint may hold them in a narrower dtype than F32.
    pub is_inferred: bool,
    /// It is read as F16.
    pub is_e5m2: bool,
    data: Data<'a>,
}

#[derive(Clone)]
enum Data<'a> {
    Loaded(Tensor),
    /// In the crate's own backend, which reads no more than it is asked for.
    Mapped(VarBuilder<'a>),
}

impl Stored<'_> {
    pub(crate) fn loaded(name: &str, tensor: Tensor) -> Result<Self> {
        let tensor = match tensor.dtype() {
            DType::F8E8M0 => with_bytes(&tensor, |bytes| {
                Tensor::from_slice(bytes, tensor.shape(), &Device::Cpu)
            })??,
            _ => tensor.detach().contiguous()?,
        };
        let (dims, dtype) = (tensor.dims().to_vec(), tensor.dtype());
        Ok(Self {
            name: name.into(),
            dims,
            dtype,
            is_inferred: false,
            is_e5m2: false,
            data: Data::Loaded(tensor),
        })
    }

    pub(crate) fn is_mapped(&self) -> bool {
        matches!(self.data, Data::Mapped(_))
    }

    pub(crate) fn elem_count(&self) -> usize {
        self.dims.iter().product()
    }

    pub(crate) fn read(&self, submatrix: Submatrix) -> Result<Tensor> {
        let tensor = match &self.data {
            Data::Loaded(tensor) => submatrix.of(tensor),
            Data::Mapped(root) => root
                .get_unchecked_dtype(&Request::Submatrix(submatrix).name(&self.name), self.dtype)
                .and_then(|tensor| tensor.to_device(&Device::Cpu)),
        };
        tensor.map_err(|error| about(&self.name, error))
    }

    pub(crate) fn whole(&self) -> Result<Tensor> {
        let count = self.elem_count();
        self.read(Submatrix::new(0, (1, count), 0..1, 0..count))?.reshape(self.dims.as_slice())
    }

    pub(crate) fn require_dims(&self, expected: &[usize]) -> Result<()> {
        if self.dims != expected {
            bail!("{}: the shape is {:?}; expected {expected:?}", self.name, self.dims)
        }
        Ok(())
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self.dtype, DType::BF16 | DType::F16 | DType::F32 | DType::F64)
    }

    pub(crate) fn require_float(&self) -> Result<()> {
        if !self.is_float() {
            bail!("{}: the dtype is {:?}; expected BF16, F16 or F32", self.name, self.dtype)
        }
        Ok(())
    }
}
