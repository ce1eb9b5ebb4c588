//! A step's tables on the device: its tokens, its tiles of prompt tokens, and its pages.

use super::abi::{self, Pointer, QUERY_TILE_TOKENS};
use super::call::Call;
use crate::format::{BatchEntry, PAGE_TOKENS, first_visible_page};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result;
use candle_core::{Result, Tensor, bail};
use std::cmp::Reverse;

const _: () = assert!(abi::PAGE_TOKENS == PAGE_TOKENS);

/// Where the tables begin among some words, and their lengths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchTables {
    first_word: usize,
    pub(super) tokens: usize,
    /// The queries of decoding sequences come first.
    pub(super) decoding: usize,
    pub tiles: usize,
}

impl BatchTables {
    /// Appends the queries and tiles to `words`, and to `pages` the pages that `window` reaches.
    /// Only the latter's number depends on the sequences' lengths.
    pub fn write(
        entries: &[BatchEntry],
        window: usize,
        words: &mut Vec<u32>,
        pages: &mut Vec<u32>,
    ) -> Self {
        let (mut tokens, mut first_page) = (0, 0);
        let with_starts = entries.iter().map(|entry| {
            if !entry.is_padding {
                let passed = first_visible_page(entry.past, window);
                first_page = pages.len() as i32 - passed as i32;
                pages.extend(&entry.pages[passed..]);
            }
            tokens += entry.tokens;
            (entry, tokens - entry.tokens, first_page)
        });
        let (decoding, prompts): (Vec<_>, Vec<_>) =
            with_starts.partition(|(entry, ..)| entry.is_decoding);
        let (mut queries, mut tiles) = (Vec::with_capacity(tokens), Vec::new());
        for &(entry, first_token, first_page) in decoding.iter().chain(&prompts) {
            for first in (0..entry.tokens).step_by(QUERY_TILE_TOKENS).filter(|_| !entry.is_decoding)
            {
                let first_query = (queries.len() + first) as i32;
                let count = QUERY_TILE_TOKENS.min(entry.tokens - first) as i32;
                tiles.push(abi::QueryTile { first_query, queries: count });
            }
            queries.extend((first_token..).zip(entry.positions()).map(|(token, position)| {
                abi::Query {
                    token: token as i32,
                    position: position as i32,
                    slot: if entry.is_padding { -1 } else { entry.slot(position) as i32 },
                    first_page,
                }
            }));
        }
        // The tiles with the most keys go first, so that the blocks end together.
        tiles.sort_by_key(|tile| Reverse(queries[tile.first_query as usize].position));

        let first_word = words.len();
        let fields = queries.iter().flat_map(|q| [q.token, q.position, q.slot, q.first_page]);
        let fields = fields.chain(tiles.iter().flat_map(|tile| [tile.first_query, tile.queries]));
        words.extend(fields.map(i32::cast_unsigned));
        let decoding = decoding.iter().map(|(entry, ..)| entry.tokens).sum();
        Self { first_word, tokens, decoding, tiles: tiles.len() }
    }

    /// `words` holds on the device what [`Self::write`] appended to, and the pages from `first_page`.
    pub fn in_tensor(self, words: &Tensor, first_page: usize) -> Batch {
        Batch { words: words.clone(), first_page, tables: self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    words: Tensor,
    first_page: usize,
    pub(super) tables: BatchTables,
}

impl Batch {
    pub fn tokens(&self) -> usize {
        self.tables.tokens
    }

    /// The addresses of the queries, the tiles and the pages.
    pub(super) fn read(&self, call: &mut Call) -> Result<[Pointer; 3]> {
        let start = call.read(&self.words)?;
        let [queries, pages] =
            [self.tables.first_word, self.first_page].map(|word| start + 4 * word as Pointer);
        Ok([queries, queries + (self.tables.tokens * size_of::<abi::Query>()) as Pointer, pages])
    }
}

/// Queues a copy of `words` to the start of a contiguous U32 tensor, with no allocation.
pub(crate) fn upload(words: &[u32], to: &Tensor) -> Result<()> {
    if words.len() > to.elem_count() {
        bail!("a step has {} words of input; expected at most {}", words.len(), to.elem_count())
    }
    let stream = to.device().as_cuda_device()?.cuda_stream();
    let start = Call::new(&stream)?.read(to)?;
    // SAFETY: the tensor has room, and the driver has staged pageable memory when it returns.
    unsafe { result::memcpy_htod_async(start, words, stream.cu_stream()) }.w()
}
