//! The safetensors files of a folder, and their headers.

use super::listing::{Index, list_files};
use super::text::refuse_lfs_pointer;
use crate::checkpoint::audit::is_harmless;
use crate::checkpoint::dialect::comfy::blocks::check_for_stock_builder;
use crate::checkpoint::dialect::comfy::headers::{Descriptions, described_layers};
use crate::checkpoint::layer::names::{holds_a_scale, names_an_input_scale};
use crate::error::about;
use candle_core::{Result, bail};
use safetensors::tensor::{Dtype, Metadata};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Where and how one tensor is stored.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub dtype: Dtype,
    pub dims: Vec<usize>,
    /// An index into [`Folder::files`].
    pub file: usize,
    pub bytes: Range<usize>,
    /// Other files that hold an outdated tensor of this name.
    pub stale_copies: Vec<usize>,
}

/// The tensors of a checkpoint. If there is an index, each comes from the file that it names, and
/// no other exists.
#[derive(Debug, Default)]
pub(crate) struct Folder {
    pub files: Vec<PathBuf>,
    pub headers: BTreeMap<String, Header>,
    /// Tensors in `files` that the index leaves out. A stock `VarBuilder` would serve them.
    pub leftovers: BTreeSet<String>,
    pub comfy: Descriptions,
    /// The headers have been read, and no weight has a scale.
    pub is_unscaled: bool,
}

impl Folder {
    /// Checks each file against its header, without reading any tensor.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (files, index) = list_files(path)?;
        let mut copies = BTreeMap::<String, Vec<Header>>::new();
        let mut described = BTreeMap::new();
        for (file, path) in files.iter().enumerate() {
            let (start, metadata) =
                read_metadata(path).map_err(|error| about(path.display(), error))?;
            described
                .extend(described_layers(&metadata).map_err(|error| about(path.display(), error))?);
            for (name, info) in metadata.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                let (dtype, dims) = (info.dtype, info.shape.clone());
                let header = Header { dtype, dims, file, bytes, stale_copies: Vec::new() };
                copies.entry(name).or_default().push(header);
            }
        }
        let mut folder = Self { files, ..Self::default() };
        for (name, copies) in copies {
            match index.as_ref().map(|index| (index, index.files.get(&name))) {
                Some((_, None)) => drop(folder.leftovers.insert(name)),
                Some((index, Some(file))) => folder.add(name, copies, Some((index, file)))?,
                None => folder.add(name, copies, None)?,
            }
        }
        index.iter().try_for_each(|index| folder.check_absent(index))?;
        folder.comfy = Descriptions::new(described, &folder.headers);
        folder.is_unscaled = !holds_a_scale(&folder.headers);
        Ok(folder)
    }

    /// An index may list a module that was taken out whole, such as a tied output layer: whoever
    /// needs that will say so. But a layer that has lost its bias would run without it.
    fn check_absent(&self, index: &Index) -> Result<()> {
        for (name, file) in index.files.iter().filter(|(name, _)| !self.headers.contains_key(*name))
        {
            let module = name.rfind('.').map(|dot| &name[..=dot]);
            let is_part = module.is_some_and(|module| self.names_from(module).next().is_some());
            if is_part && !is_harmless(name) && !names_an_input_scale(name) {
                let (file, index) = (file.display(), &index.name);
                bail!("`{name}` is missing; expected it in {file}, as {index} says")
            }
        }
        Ok(())
    }

    /// Takes the copy of a tensor that is in the file `listed` or, without an index, the only one.
    fn add(
        &mut self,
        name: String,
        mut copies: Vec<Header>,
        listed: Option<(&Index, &PathBuf)>,
    ) -> Result<()> {
        let path = |copy: &Header| self.files[copy.file].display();
        let position = match (listed, &copies[..]) {
            (None, [first, second, ..]) => {
                let (first, second) = (path(first), path(second));
                bail!("`{name}` is in both {first} and {second}; expected it in one, or an index")
            }
            (None, _) => 0,
            (Some((Index { name: index, .. }, listed)), _) => {
                let Some(position) =
                    copies.iter().position(|copy| self.files[copy.file] == *listed)
                else {
                    let (found, listed) = (path(&copies[0]), listed.display());
                    bail!("`{name}` is in {found}; expected it in {listed}, as {index} says")
                };
                position
            }
        };
        let header = copies.swap_remove(position);
        let stale_copies = copies.iter().map(|copy| copy.file).collect();
        self.headers.insert(name, Header { stale_copies, ..header });
        Ok(())
    }

    /// The files in an order for a stock `VarBuilder`, which takes a tensor from the last file that
    /// has it.
    pub(crate) fn files_in_override_order(&self) -> Result<Vec<PathBuf>> {
        let repeated: Vec<_> =
            self.headers.iter().filter(|(_, header)| !header.stale_copies.is_empty()).collect();
        let (mut left, mut ordered) = (Vec::from_iter(0..self.files.len()), Vec::new());
        while let Some(&first) = left.first() {
            let still_overridden = |file: usize| {
                repeated.iter().find(|(_, header)| {
                    header.file == file && header.stale_copies.iter().any(|old| left.contains(old))
                })
            };
            match (
                left.iter().position(|&file| still_overridden(file).is_none()),
                still_overridden(first),
            ) {
                (None, Some((name, _))) => bail!(
                    "the files override each other's tensors, such as `{name}`, which a stock \
                     VarBuilder cannot follow; expected `Checkpoint::open`"
                ),
                (next, _) => ordered.push(self.files[left.remove(next.unwrap_or(0))].clone()),
            }
        }
        Ok(ordered)
    }

    pub(crate) fn read_bytes(&self, header: &Header) -> Result<Vec<u8>> {
        let (mut file, mut bytes) =
            (File::open(&self.files[header.file])?, vec![0; header.bytes.len()]);
        file.seek(SeekFrom::Start(header.bytes.start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The names that begin with `start`.
    pub(crate) fn names_from<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a String> {
        let names = self.headers.range(start.to_owned()..).map(|(name, _)| name);
        names.take_while(move |name| name.starts_with(start))
    }
}

/// Refuses files that would be misread by someone who does not see their metadata. Broken ones pass.
pub(crate) fn check_dialect(files: &[PathBuf], has_scheme: bool) -> Result<()> {
    files.iter().try_for_each(|path| match read_metadata(path) {
        Ok((_, file)) => {
            check_for_stock_builder(&file, has_scheme).map_err(|error| about(path.display(), error))
        }
        Err(_) => Ok(()),
    })
}

/// The header, and the offset at which the data starts.
pub(crate) fn read_metadata(path: &Path) -> Result<(usize, Metadata)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut start = Vec::new();
    file.by_ref().take(64).read_to_end(&mut start)?;
    refuse_lfs_pointer(&start)?;
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(length) = length.filter(|&length| length <= MAX_HEADER_BYTES && 8 + length <= size)
    else {
        bail!("the file is truncated or of another format; expected a safetensors header")
    };
    let mut header = vec![0; length as usize];
    file.seek(SeekFrom::Start(8))?;
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| about("invalid safetensors header", error))?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    if size != expected {
        let fault = if size < expected { "truncated" } else { "too long" };
        bail!("the file is {fault}: it has {size} bytes; expected {expected} by its header")
    }
    Ok((8 + header.len(), metadata))
}
