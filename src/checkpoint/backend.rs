//! A `VarBuilder` backend that knows how each tensor is stored.

use super::adapter::beside;
use super::config::{QuantConfig, find_scheme};
use super::files::folder::{Folder, Header, check_dialect};
use super::files::listing::list_files;
use super::layer::dense::{layer_of, read_dense};
use super::layer::names::{has_scale, names_a_scale};
use super::layer::scales::exponents_as_numbers;
use super::tensors::submatrix::Request;
use super::tensors::{Reader, candle_dtype, from_stored_bytes};
use crate::error::about;
use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use memmap2::Mmap;
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const OWN_BACKEND: &str = "`Checkpoint::open`, which applies it";

/// A checkpoint, mapped into memory.
///
/// Its [`VarBuilder`] gives this crate's layers the raw tensors, and only the share that they ask
/// for. Anyone who asks for a quantized `weight` as BF16, F16 or F32 gets the scaled values, so a
/// model that was written for unquantized checkpoints runs as it is.
///
/// ```no_run
/// use candle_core::{DType, Device};
/// use candle_fp8::Checkpoint;
///
/// // SAFETY: nothing changes the files while the program runs.
/// let checkpoint = unsafe { Checkpoint::open("Qwen3-30B-A3B-FP8")? };
/// let vb = checkpoint.var_builder(DType::BF16, &Device::Cpu);
/// let q_proj = candle_nn::linear_no_bias(2048, 4096, vb.pp("model.layers.0.self_attn.q_proj"))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    quant: QuantConfig,
    files: Arc<[Mmap]>,
}

impl Checkpoint {
    /// The safetensors files of a folder: those of its index, if it has one. A file that overrides
    /// a tensor of another comes after it, as `VarBuilder::from_mmaped_safetensors` needs.
    pub fn files(dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = dir.as_ref();
        beside::refuse(dir, OWN_BACKEND)?;
        let (files, index) = list_files(dir)?;
        require_weights(dir, &files)?;
        // Whoever opens a missing or broken file or config reports it.
        let scheme = find_scheme(dir).ok().flatten();
        check_dialect(&files, scheme.is_some_and(|scheme| !scheme.rules.is_empty()))?;
        match index.and_then(|_| Folder::read(dir).ok()) {
            Some(folder) => folder.files_in_override_order(),
            None => Ok(files),
        }
    }

    /// The name of each tensor of a folder, with the file that it comes from. Tensors that the
    /// index does not list are left out.
    pub fn tensor_files(dir: impl AsRef<Path>) -> Result<BTreeMap<String, PathBuf>> {
        beside::refuse(dir.as_ref(), OWN_BACKEND)?;
        let Folder { files, headers, .. } = Folder::read(dir.as_ref())?;
        require_weights(dir.as_ref(), &files)?;
        Ok(headers.into_iter().map(|(name, header)| (name, files[header.file].clone())).collect())
    }

    /// Opens and checks a folder, one safetensors file, or the files of an index.
    ///
    /// No config is needed. A file takes the one beside it only if it has transformers' or
    /// diffusers' name for a model, such as `model.safetensors`. A PEFT adapter that lies beside
    /// the weights is applied.
    ///
    /// # Safety
    ///
    /// The files must not change while this value, or a `VarBuilder` made from it, is alive.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let quant = QuantConfig::from_dir(&path)?;
        require_weights(path.as_ref(), &quant.folder.files)?;
        let map = |path: &PathBuf| {
            // SAFETY: the caller promises that the file does not change.
            let mapped = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
            mapped.map_err(|error| about(path.display(), error))
        };
        Ok(Self { files: quant.folder.files.iter().map(map).collect::<Result<_>>()?, quant })
    }

    /// The same as [`QuantConfig::from_dir`].
    pub fn quant_config(&self) -> QuantConfig {
        self.quant.clone()
    }

    /// A `VarBuilder` over the checkpoint, with `dtype` and `device` as its defaults.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), dtype, device.clone())
    }
}

pub(super) fn require_weights(dir: &Path, files: &[PathBuf]) -> Result<()> {
    if files.is_empty() {
        bail!("{} has no weights; expected model.safetensors or an index", dir.display())
    }
    Ok(())
}

struct Backend(Checkpoint);

impl Backend {
    /// A packed weight also answers to `weight`.
    fn header(&self, name: &str) -> Option<&Header> {
        let headers = &self.0.quant.folder.headers;
        headers.get(name).or_else(|| headers.get(&format!("{name}_packed")))
    }

    fn answer(&self, header: &Header, request: Option<Request>) -> Result<Tensor> {
        candle_dtype(header.dtype)?;
        let size = header.dtype.bitsize() / 8;
        let Some(bytes) =
            self.0.files.get(header.file).and_then(|file| file.get(header.bytes.clone()))
        else {
            bail!("the file has changed; expected it to stay as it was opened")
        };
        let tensor = |bytes: &[u8], dims: &[usize]| from_stored_bytes(bytes, header.dtype, dims);
        match request {
            None => tensor(bytes, &header.dims),
            Some(_) if bytes.is_empty() => {
                bail!("the shape is {:?}; expected elements", header.dims)
            }
            Some(Request::Submatrix(submatrix)) => {
                match submatrix.of_bytes(bytes, size).as_deref() {
                    Some([run]) => tensor(run, &[submatrix.rows, submatrix.cols]),
                    Some(runs) => tensor(&runs.concat(), &[submatrix.rows, submatrix.cols]),
                    None => bail!("{submatrix:?} is outside the shape {:?}", header.dims),
                }
            }
            Some(_) => tensor(&bytes[..size], &[])?.broadcast_as(&*header.dims),
        }
    }

    /// A tensor on the CPU. Only the shape that is `wanted` tells a weight from ComfyUI's padding.
    fn read(&self, name: &str, wanted: Option<&[usize]>, dtype: DType) -> Result<Tensor> {
        self.0.quant.merged(name, dtype, |dtype| self.read_stored(name, wanted, dtype))
    }

    fn read_stored(&self, name: &str, wanted: Option<&[usize]>, dtype: DType) -> Result<Tensor> {
        let header =
            self.header(name).ok_or_else(|| Error::CannotFindTensor { path: name.into() }.bt())?;
        let stored = candle_dtype(header.dtype).map_err(|error| about(name, error))?;
        let reader = Reader::new(&self.0.quant, &self.0.var_builder(dtype, &Device::Cpu));
        let wants_values = matches!(dtype, DType::BF16 | DType::F16 | DType::F32 | DType::F64);
        if header.dtype == Dtype::I8 && dtype != DType::U8 && !has_scale(&reader, layer_of(name)) {
            bail!("{name}: the dtype is I8 and there is no scale; expected I8 only for packed FP4")
        }
        let is_codes = match stored {
            // A stack of experts may be a bare parameter, whose name does not end in `weight`.
            DType::F8E4M3 => !names_a_scale(name),
            DType::U8 => layer_of(name) != name,
            _ => header.dtype == Dtype::F8_E5M2,
        };
        let tensor = if wants_values && (is_codes || has_scale(&reader, layer_of(name))) {
            let mut dims = header.dims.clone();
            if let (DType::U8, Some(cols)) = (stored, dims.last_mut()) {
                *cols = cols.saturating_mul(2);
            }
            let may_be_padded = self.0.quant.folder.comfy.is_declared;
            let wanted = wanted.filter(|wanted| may_be_padded && wanted.len() == dims.len());
            read_dense(&reader, name, wanted.unwrap_or(&dims), dtype)?
        } else if wants_values && stored == DType::F8E8M0 {
            let powers = exponents_as_numbers(&self.answer(header, None)?)?;
            Tensor::from_vec(powers, &*header.dims, &Device::Cpu)?.to_dtype(dtype)?
        } else {
            self.answer(header, None)?.to_dtype(dtype)?
        };
        Ok(tensor)
    }
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.read(name, Some(shape.dims()), dtype)?;
        if tensor.shape() != &shape {
            bail!("{name}: the shape is {:?}; expected {:?}", tensor.dims(), shape.dims())
        }
        tensor.to_device(device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let Some((tensor, request)) = Request::parse(name).filter(|_| self.contains_tensor(name))
        else {
            return self.read(name, None, dtype)?.to_device(device);
        };
        let folder = &self.0.quant.folder;
        match request {
            Request::Description => {
                Tensor::new(folder.comfy.by_weight[tensor].to_string().as_bytes(), &Device::Cpu)
            }
            request => self.answer(&folder.headers[tensor], Some(request)),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let Folder { headers, comfy, .. } = &*self.0.quant.folder;
        match Request::parse(name) {
            Some((tensor, Request::Description)) => comfy.by_weight.contains_key(tensor),
            Some((tensor, Request::E5m2)) => {
                headers.get(tensor).is_some_and(|header| header.dtype == Dtype::F8_E5M2)
            }
            Some((tensor, _)) => headers.contains_key(tensor),
            None => self.header(name).is_some(),
        }
    }
}
