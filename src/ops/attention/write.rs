//! The norms of queries and keys, RoPE, and the write to the KV cache: one kernel on a GPU.

use super::fp8_rows::StoreRows;
use super::ledger::Access;
use super::table::Table;
use super::{Batch, KvPages, Rope};
use crate::cpu;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::format::limits::{MAX_HEAD_WIDTH, MAX_HEADS};
use crate::format::{BatchEntry, Side};
use crate::ops::host::{self, Locked};
use crate::ops::{RmsNorm, check};
use candle_core::{CpuStorage, InplaceOp2, Layout, Result, Tensor, bail};

/// The queries, keys and values of a step, each `[tokens, heads, width]`. They may be views of one
/// projection's output, and are then read in place.
#[derive(Clone, Copy, Debug)]
pub struct Qkv<'a> {
    q: &'a Tensor,
    k: Option<&'a Tensor>,
    v: Option<&'a Tensor>,
    norms: [Option<&'a RmsNorm>; 2],
    value_norm: Option<&'a RmsNorm>,
    rope_parts: Option<[&'a Tensor; 2]>,
}

impl<'a> Qkv<'a> {
    /// For a cache with keys and values.
    pub fn new(q: &'a Tensor, k: &'a Tensor, v: &'a Tensor) -> Self {
        Self { v: Some(v), ..Self::latent(q, k) }
    }

    /// For a latent cache. `latent` is `[tokens, 1, rank]`.
    pub fn latent(q: &'a Tensor, latent: &'a Tensor) -> Self {
        Self { k: Some(latent), ..Self::queries(q) }
    }

    /// For a layer that reads another layer's pages. Nothing is written to them.
    pub fn queries(q: &'a Tensor) -> Self {
        Self { q, k: None, v: None, norms: [None; 2], value_norm: None, rope_parts: None }
    }

    /// Normalizes each head of the queries, and of the keys or the latent, before RoPE.
    pub fn with_norms(self, q: Option<&'a RmsNorm>, k: Option<&'a RmsNorm>) -> Self {
        Self { norms: [q, k], ..self }
    }

    /// Normalizes each head of the values, as Gemma 4 does.
    pub fn with_value_norm(self, value_norm: Option<&'a RmsNorm>) -> Self {
        Self { value_norm, ..self }
    }

    /// Rotates these in place of the queries and keys, and appends them to each head, as MLA does.
    /// `k` may have one head that serves all.
    pub fn with_rope_parts(self, q: &'a Tensor, k: &'a Tensor) -> Self {
        Self { rope_parts: Some([q, k]), ..self }
    }
}

/// Normalizes and rotates queries and keys, writes the keys and values into `pages`, and returns
/// the queries, `[tokens, heads, width]`. [`Attention`](super::Attention) has an example.
///
/// All arithmetic is F32, and each result is rounded once.
pub fn rope_and_cache(qkv: Qkv, rope: &Rope, pages: &KvPages, batch: &Batch) -> Result<Tensor> {
    let Qkv { q, k, v, norms: [q_norm, k_norm], value_norm, rope_parts } = qkv;
    if (k.is_none() && k_norm.is_some()) || (v.is_none() && value_norm.is_some()) {
        bail!("there is a norm for keys or values that were not given; expected `Qkv::new`")
    }
    let parts = |names: [&'static str; 2], x, norm, side: usize| {
        let rotated = rope_parts.map(|parts| Part::new(names[1], parts[side], None, true));
        [Part::new(names[0], x, norm, rope_parts.is_none())].into_iter().chain(rotated).collect()
    };
    let q_parts: Vec<Part> = parts(["q", "the rotated part of q"], q, q_norm, 0);
    let k_parts = k.map(|k| parts(["k", "the rotated part of k"], k, k_norm, 1));
    let q_width = q_parts.iter().map(|part| part.width()).sum();
    let heads = q.dims().get(1).copied().unwrap_or(0);
    if !(1..=MAX_HEADS).contains(&heads) || q_width > 2 * MAX_HEAD_WIDTH {
        bail!(
            "q has shape {:?}; expected [tokens, heads, width] with 1 to {MAX_HEADS} heads of at \
             most {}",
            q.dims(),
            2 * MAX_HEAD_WIDTH
        )
    }
    let table = pages.table_in(batch, if k.is_some() { Access::Write } else { Access::Read })?;
    check::on_device("RoPE", &rope.frequencies, &table.device)?;
    let mut writer = Writer::new(Some(rope), pages, table);
    if let Some(k_parts) = k_parts {
        writer.add_to_cache(k_parts, v.map(|v| Part::new("v", v, value_norm, false)))?;
    }
    writer.add(q_parts, None, (heads, q_width))?;
    let q = writer.run((heads, q_width))?;
    if let Some(owner) = pages.owner.filter(|_| k.is_some()) {
        table.claims().iter().for_each(|claim| claim.note_written(owner.layer));
    }
    Ok(q)
}

/// Some channels of each head.
pub(super) struct Part<'a> {
    name: &'static str,
    source: Tensor,
    norm: Option<&'a RmsNorm>,
    rotates: bool,
}

impl<'a> Part<'a> {
    pub(super) fn new(
        name: &'static str,
        source: &Tensor,
        norm: Option<&'a RmsNorm>,
        rotates: bool,
    ) -> Self {
        Self { name, source: source.clone(), norm, rotates }
    }

    fn width(&self) -> usize {
        self.source.dims().last().copied().unwrap_or(0)
    }
}

/// A checked part, and where it goes.
struct HeadCopy<'a> {
    part: Part<'a>,
    /// `None` for the queries.
    side: Option<Side>,
    first_col: usize,
}

pub(super) struct Writer<'a> {
    copies: Vec<HeadCopy<'a>>,
    rope: Option<&'a Rope>,
    pages: &'a KvPages,
    table: &'a Table,
}

impl<'a> Writer<'a> {
    pub(super) fn new(rope: Option<&'a Rope>, pages: &'a KvPages, table: &'a Table) -> Self {
        Self { copies: Vec::new(), rope, pages, table }
    }

    pub(super) fn add_to_cache(
        &mut self,
        k_parts: Vec<Part<'a>>,
        v: Option<Part<'a>>,
    ) -> Result<()> {
        let KvPages { values, shape, .. } = self.pages;
        self.add(k_parts, Some(Side::Keys), (shape.kv_heads, shape.key_width))?;
        match (v, values) {
            (Some(v), Some(_)) => {
                self.add(vec![v], Some(Side::Values), (shape.kv_heads, shape.value_width))
            }
            (None, None) => Ok(()),
            (Some(_), None) => {
                bail!("the KV cache is latent, but got values; expected `Qkv::latent`")
            }
            (None, Some(_)) => bail!("the KV cache has values, but got none; expected `Qkv::new`"),
        }
    }

    /// Checks `parts`, which lie side by side in `heads` heads of `width`.
    fn add(
        &mut self,
        parts: Vec<Part<'a>>,
        side: Option<Side>,
        (heads, width): (usize, usize),
    ) -> Result<()> {
        let (tokens, device) = (self.table.tokens, &self.table.device);
        let found: usize = parts.iter().map(Part::width).sum();
        if found != width {
            bail!(
                "{} has {found} channels a head in all; expected the KV cache's {width}",
                parts[0].name
            )
        }
        let mut first_col = 0;
        for mut part in parts {
            let (name, width) = (part.name, part.width());
            if first_col > 0 && part.source.dims() == [tokens, 1, width] {
                part.source = part.source.broadcast_as((tokens, heads, width))?;
            }
            check::dtype(name, &part.source, self.pages.dtype)?;
            check::detached(name, &part.source)?;
            part.source =
                check::strided_input(name, &part.source, &[tokens, heads, width], device)?;
            if let Some(norm) = part.norm {
                check::on_device("a norm's weight", &norm.weight, device)?;
                if norm.width() != width {
                    bail!("the norm of {name} is {} wide; expected a head's {width}", norm.width())
                }
            }
            let rotated = self.rope.filter(|_| part.rotates).map_or(1, Rope::width);
            if width < rotated {
                bail!("{name} has {width} channels a head; expected at least {rotated}")
            }
            self.copies.push(HeadCopy { part, side, first_col });
            first_col += width;
        }
        Ok(())
    }

    /// Returns the queries, which have `heads` heads of `width`.
    pub(super) fn run(&self, (heads, width): (usize, usize)) -> Result<Tensor> {
        let (shape, dtype) = ((self.table.tokens, heads, width), self.pages.dtype);
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = &self.table.device {
            let copies =
                self.copies.iter().map(|HeadCopy { part, side, first_col }| cuda::HeadCopy {
                    source: &part.source,
                    norm: part.norm.map(|norm| (&norm.weight, norm.eps)),
                    rotates: part.rotates,
                    side: *side,
                    first_col: *first_col,
                });
            let rope = self.rope.map(|rope| (&*rope.rotation, &rope.frequencies));
            let (copies, batch): (Vec<_>, _) = (copies.collect(), self.table.on_gpu()?);
            let q = cuda::rope_and_cache(
                device,
                &copies,
                rope,
                (self.pages.on_gpu(), batch),
                (heads, width),
            )?;
            return Ok(crate::ops::from_cuda(q, shape));
        }
        let q = Tensor::zeros(shape, dtype, &self.table.device)?;
        let turns = self.rope.map(|rope| cpu::Turns::new(&rope.rotation, &self.table.entries[..]));
        for copies in self.copies.chunk_by(|one, next| one.side == next.side) {
            let copy_to = |out: &Tensor, cache_of| {
                copies.iter().try_for_each(|copy| {
                    let op = CopyOnCpu { copy, turns: turns.as_ref(), cache_of };
                    out.inplace_op2(&copy.part.source.contiguous()?, &op)
                })
            };
            let (shape, table) = (self.pages.shape, self.table);
            match copies[0].side.map(|side| (self.pages.pool(side), shape.fp8_rows(side))) {
                None => copy_to(&q, None)?,
                Some((pool, None)) => copy_to(pool, Some(&table.entries[..]))?,
                Some((pool, Some(format))) => {
                    // A row's power of two depends on all of its parts.
                    let dims = (table.tokens, shape.kv_heads, format.width);
                    let rows = Tensor::zeros(dims, dtype, &table.device)?;
                    copy_to(&rows, None)?;
                    pool.inplace_op2(&rows, &StoreRows { format, table })?
                }
            }
        }
        Ok(q)
    }
}

struct CopyOnCpu<'a> {
    copy: &'a HeadCopy<'a>,
    turns: Option<&'a cpu::Turns>,
    cache_of: Option<&'a [BatchEntry]>,
}

impl InplaceOp2 for CopyOnCpu<'_> {
    fn name(&self) -> &'static str {
        "candle-fp8 rope and cache"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        source: &CpuStorage,
        layout: &Layout,
    ) -> Result<()> {
        let HeadCopy { part, side, first_col } = self.copy;
        let weight = part.norm.map(|norm| (Locked::new(&norm.weight), norm.eps));
        let norm = weight
            .as_ref()
            .map(|(weight, eps)| weight.slice().map(|weight| cpu::Norm { weight, eps: *eps }));
        let copy = cpu::HeadCopy {
            norm: norm.transpose()?,
            turns: self.turns.filter(|_| part.rotates),
            factors: self
                .turns
                .filter(|_| side.is_none())
                .and_then(|turns| turns.growth.as_deref()),
            cache_of: self.cache_of,
            out_width: out_layout.dims()[out_layout.dims().len() - 1],
            first_col: *first_col,
        };
        copy.run(&Locked::input(source, layout).matrices()?, host::floats_mut(out)?);
        Ok(())
    }
}
