//! The forward pass: one step of any number of sequences.

use super::decoder::Decoder;
use crate::format::{BatchEntry, PAGE_TOKENS, is_decoding};
use crate::ops::{self, Batch, KvPages};
use crate::step::{KvCache, SequenceId};
use crate::variant::with_low_latency;
use candle_core::{DType, Result, Tensor, bail};

/// A longer step runs in chunks of this many tokens, which bounds its scratch memory.
const CHUNK_TOKENS: usize = 8192;

/// Adds up the partial results of all ranks.
pub(super) type Sum<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

/// What a step returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    /// The logits after every token.
    AllLogits,
    /// The logits after each sequence's last token.
    LastLogits,
    /// The largest of those, as U32 ids on the host.
    Greedy,
}

impl Decoder {
    /// A KV cache for this decoder, with room for `tokens` tokens of all its sequences together.
    pub fn cache(&self, tokens: usize) -> Result<KvCache> {
        let shape = self.layers[0].attention.kv_shape();
        KvCache::new(shape, self.layers.len(), tokens, self.dtype, &self.device)
    }

    /// Appends tokens to sequences of `cache`, and gives the logits after the last token of each:
    /// F32 `[sequences, vocabulary]`. Prompts and single tokens may be mixed. After an error, such
    /// as a full cache, every sequence is as it was.
    ///
    /// On a GPU, a step of one token for each of up to 256 sequences is one launch of a CUDA graph.
    ///
    /// ```
    /// # use candle_fp8::models::{Decoder, DecoderConfig};
    /// # let dir = "tests/data/deepseek_v3-fp8-block";
    /// # let checkpoint = unsafe { candle_fp8::Checkpoint::open(dir)? };
    /// # let vb = checkpoint.var_builder(candle_core::DType::F32, &candle_core::Device::Cpu);
    /// # let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &checkpoint.quant_config(), vb)?;
    /// let mut cache = model.cache(4096)?;
    /// let (first, second) = (cache.add(), cache.add());
    /// let next = model.step_greedy(&mut cache, &[(first, &[1, 2, 3])])?;
    /// let logits = model.step(&mut cache, &[(first, &next), (second, &[4, 5, 6, 7])])?;
    /// assert_eq!(logits.dims(), [2, model.config().vocab_size()]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn step(&self, cache: &mut KvCache, tokens: &[(SequenceId, &[u32])]) -> Result<Tensor> {
        self.require_one_rank("step_with_sum")?;
        self.run(cache, tokens, None, Wanted::LastLogits)
    }

    /// [`Self::step`] that gives each sequence's likeliest next token, found on the device. NaN
    /// logits are an error that names their sequence.
    pub fn step_greedy(
        &self,
        cache: &mut KvCache,
        tokens: &[(SequenceId, &[u32])],
    ) -> Result<Vec<u32>> {
        self.require_one_rank("step_with_sum")?;
        self.run(cache, tokens, None, Wanted::Greedy)?.to_vec1()
    }

    /// [`Self::step`] on one rank of several. All ranks must be given the same tokens. Twice in each
    /// layer they call `sum` with their partial results, and it must return the total to each.
    pub fn step_with_sum(
        &self,
        cache: &mut KvCache,
        tokens: &[(SequenceId, &[u32])],
        sum: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.run(cache, tokens, Some(&sum), Wanted::LastLogits)
    }

    pub(super) fn require_one_rank(&self, alternative: &str) -> Result<()> {
        match self.config.shard().world() {
            1 => Ok(()),
            world => bail!("this decoder is one rank of {world}; use `{alternative}`"),
        }
    }

    /// Checks `tokens`, which follow `past` others.
    pub(super) fn check_tokens(&self, tokens: &[u32], past: usize) -> Result<()> {
        let (vocab_size, context) = (self.config.vocab_size, self.config.context);
        if tokens.is_empty() {
            bail!("the decoder got no tokens; expected one or more")
        }
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab_size) {
            bail!("token id {id} is outside the vocabulary; expected 0 to {}", vocab_size - 1)
        }
        if past + tokens.len() > context {
            bail!(
                "{} tokens are past the context; `max_position_embeddings` allows {context}",
                past + tokens.len()
            )
        }
        Ok(())
    }

    pub(super) fn run(
        &self,
        cache: &mut KvCache,
        tokens: &[(SequenceId, &[u32])],
        sum: Option<Sum>,
        wanted: Wanted,
    ) -> Result<Tensor> {
        let found = (cache.layers.len(), cache.layers[0].shape(), cache.layers[0].keys().dtype());
        let expected = (self.layers.len(), self.layers[0].attention.kv_shape(), self.dtype);
        if found != expected {
            bail!(
                "the KV cache has the layers, shape and dtype {found:?}; expected the decoder's {expected:?}"
            )
        }
        if tokens.is_empty() {
            bail!("the step has no sequences; expected one or more")
        }
        tokens
            .iter()
            .try_for_each(|&(sequence, new)| self.check_tokens(new, cache.tokens(sequence)?))?;
        let additions: Vec<_> =
            tokens.iter().map(|&(sequence, new)| (sequence, new.len())).collect();
        cache.with_extended(&additions, |cache, entries| {
            let new: Vec<&[u32]> = tokens.iter().map(|&(_, new)| new).collect();
            let (logits, greedy) = if sum.is_none() && new.iter().all(|new| new.len() == 1) {
                let [logits, greedy] = self.decode(cache, &new.concat(), entries)?;
                (logits, Some(greedy))
            } else {
                (self.in_chunks(&cache.layers, &new, entries, sum, wanted)?, None)
            };
            if wanted != Wanted::Greedy {
                // A graph's logits must be copied in any case: its next launch overwrites them.
                let factor = self.config.architecture.multipliers.logits;
                return if factor == 1. && greedy.is_none() { Ok(logits) } else { logits * factor };
            }
            let ids = greedy.map_or_else(|| ops::argmax(&logits), Ok)?.to_vec1::<u32>()?;
            if let Some(row) = ids.iter().position(|&id| id == ops::NAN_ROW) {
                bail!("the logits of {:?} hold NaN; expected numbers", tokens[row].0)
            }
            Tensor::new(ids, &candle_core::Device::Cpu)
        })
    }

    /// The logits after one new token of each sequence, and the id of the largest.
    fn decode(
        &self,
        cache: &mut KvCache,
        ids: &[u32],
        entries: Vec<BatchEntry>,
    ) -> Result<[Tensor; 2]> {
        let most_pages = cache.capacity().min(self.config.context).div_ceil(PAGE_TOKENS);
        let KvCache { runner, layers, .. } = cache;
        runner.decode((self.id, most_pages), ids, entries, |ids: &Tensor, batch: &Batch| {
            let logits = self.forward(ids, layers, batch, None, None)?;
            let greedy = ops::argmax(&logits)?;
            Ok([logits, greedy])
        })
    }

    fn in_chunks(
        &self,
        pages: &[KvPages],
        tokens: &[&[u32]],
        entries: Vec<BatchEntry>,
        sum: Option<Sum>,
        wanted: Wanted,
    ) -> Result<Tensor> {
        // Latent attention treats the decoding sequences at the front of a batch apart.
        let mut order: Vec<usize> = (0..tokens.len()).collect();
        order.sort_by_key(|&index| !is_decoding(tokens[index].len()));
        let mut chunks = vec![Chunk::default()];
        for &index in &order {
            let (entry, mut done) = (&entries[index], 0);
            while done < entry.tokens {
                chunks.extend(
                    (chunks[chunks.len() - 1].ids.len() == CHUNK_TOKENS).then(Chunk::default),
                );
                let last = chunks.len() - 1;
                done += chunks[last].take(entry, &tokens[index][done..]);
            }
        }
        let mut logits = Vec::new();
        for Chunk { ids, entries, last_rows } in chunks {
            let (ids, batch) =
                (Tensor::new(ids, &self.device)?, Batch::new(entries, &self.device)?);
            // A chunk in which no sequence ends computes one row, which is dropped.
            let ends = last_rows.len();
            let rows = if ends == 0 { vec![0] } else { last_rows };
            let rows = (wanted != Wanted::AllLogits)
                .then(|| Tensor::new(rows, &self.device))
                .transpose()?;
            let found = self.forward(&ids, pages, &batch, sum, rows.as_ref())?;
            logits.extend((rows.is_none() || ends > 0).then_some(found));
        }
        let logits = Tensor::cat(&logits, 0)?;
        if order.is_sorted() {
            return Ok(logits);
        }
        let mut rows: Vec<u32> = (0..order.len() as u32).collect();
        rows.sort_by_key(|&row| order[row as usize]);
        ops::gather_rows(&logits, &Tensor::new(rows, &self.device)?, 1.)
    }

    /// The logits of all tokens, or of the `rows` among them, before their multiplier.
    fn forward(
        &self,
        ids: &Tensor,
        pages: &[KvPages],
        batch: &Batch,
        sum: Option<Sum>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        with_low_latency(|| self.run_layers(ids, pages, batch, sum, rows))
    }

    fn run_layers(
        &self,
        ids: &Tensor,
        pages: &[KvPages],
        batch: &Batch,
        sum: Option<Sum>,
        rows: Option<&Tensor>,
    ) -> Result<Tensor> {
        let total = |part: Tensor| sum.map_or_else(|| Ok(part.clone()), |sum| sum(&part));
        let mut residual =
            self.embedding.rows(ids, self.config.architecture.multipliers.embedding)?;
        let mut x = residual.apply(&self.layers[0].attention_norm)?;
        for (index, (layer, pages)) in self.layers.iter().zip(pages).enumerate() {
            let next = self.layers.get(index + 1);
            let mut mixed = total(layer.attention.forward(&x, &self.rope, pages, batch)?)?;
            if let (None, Some(rows)) = (next, rows) {
                // No later attention reads the other rows.
                mixed = ops::gather_rows(&mixed.contiguous()?, rows, 1.)?;
                residual = ops::gather_rows(&residual, rows, 1.)?;
            }
            (x, residual) = layer.feed_forward_norm.forward_residual(&mixed, &residual)?;
            let next_norm = next.map_or(&self.norm, |next| &next.attention_norm);
            (x, residual) =
                next_norm.forward_residual(&total(x.apply(&layer.feed_forward)?)?, &residual)?;
        }
        self.head.forward_as(&x, DType::F32)
    }
}

/// The tokens of one pass through the layers.
#[derive(Default)]
struct Chunk {
    ids: Vec<u32>,
    entries: Vec<BatchEntry>,
    /// The rows of the tokens that end a sequence.
    last_rows: Vec<u32>,
}

impl Chunk {
    /// Takes as many as fit of `rest`, the last new tokens of `entry`, and returns their number.
    fn take(&mut self, entry: &BatchEntry, rest: &[u32]) -> usize {
        let count = rest.len().min(CHUNK_TOKENS - self.ids.len());
        self.ids.extend(&rest[..count]);
        self.entries.push(BatchEntry::new(&entry.pages[..], entry.end() - rest.len(), count));
        self.last_rows.extend((count == rest.len()).then_some(self.ids.len() as u32 - 1));
        count
    }
}
