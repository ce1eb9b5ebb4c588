//! Stream-K: how the tiles that do not fill a GEMM's last wave are divided among all of its blocks.

use super::abi::{self, STREAM_K_WARPS};
use super::call::Call;
use std::hash::{BuildHasher, RandomState};

/// More would leave the tile's owner too many sums to read.
const MOST_PARTS: usize = 16;

/// The work of one GEMM. A worker is a block, or a pair of them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waves {
    pub tiles: usize,
    pub k_tiles: usize,
    pub workers: usize,
    /// `tiles` is only a bound, and routing or a mask decides which tile a token is in. So that its
    /// bits do not depend on that, all tiles must be cut alike.
    pub is_grouped: bool,
}

/// One way to divide the last wave. [`abi::StreamK`] describes the fields.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    pub first_tile: usize,
    pub share: usize,
    pub tile_stride: usize,
    pub workers: usize,
}

impl Waves {
    /// Cuts into equal parts, and then the one that gives every worker the same.
    pub fn divisions(self) -> impl Iterator<Item = Shares> {
        let Self { tiles, k_tiles, workers, is_grouped } = self;
        let last_wave = tiles % workers;
        let first_tile = tiles - last_wave;
        let shares = move |share: usize, tile_stride: usize| {
            let busy = (last_wave * tile_stride).div_ceil(share);
            Shares {
                first_tile,
                share,
                tile_stride,
                workers: if first_tile > 0 { workers } else { busy },
            }
        };
        let can_divide = last_wave > 0 && !(is_grouped && first_tile > 0);
        let most_parts = if can_divide { MOST_PARTS.min(workers / last_wave) } else { 0 };
        let equal = (2..=most_parts).map(move |parts| k_tiles.div_ceil(parts));
        let spread = (can_divide && !is_grouped)
            .then(|| (last_wave * k_tiles).div_ceil(workers).max(k_tiles.div_ceil(MOST_PARTS)));
        equal
            .map(move |share| shares(share, k_tiles.next_multiple_of(share)))
            .chain(spread.map(|share| shares(share, k_tiles)))
            .filter(move |shares| shares.share < k_tiles)
    }
}

impl Shares {
    /// Whether a share may hold the end of one tile and the start of the next.
    pub fn straddles(&self) -> bool {
        !self.tile_stride.is_multiple_of(self.share)
    }

    /// The most blocks that have a part of one tile.
    pub fn parts(&self) -> usize {
        self.tile_stride.div_ceil(self.share) + usize::from(self.straddles())
    }

    pub fn args(self, call: &mut Call, schedule: &abi::Schedule) -> abi::StreamK {
        let (blocks, area) = (schedule.blocks as usize, schedule.tile_tokens * schedule.tile_width);
        abi::StreamK {
            partial_sums: call.scratch(4 * blocks * area as usize),
            flags: call.scratch(8 * blocks * STREAM_K_WARPS),
            launch_id: RandomState::new().hash_one(()) | 1,
            first_tile: self.first_tile as i32,
            share: self.share as i32,
            tile_stride: self.tile_stride as i32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_the_last_wave_and_fit_the_workers() {
        let sizes = (1..300).flat_map(|tiles| [1, 2, 7, 56, 109].map(|k_tiles| (tiles, k_tiles)));
        for (tiles, k_tiles) in sizes {
            for is_grouped in [false, true] {
                for found in (Waves { tiles, k_tiles, workers: 66, is_grouped }).divisions() {
                    let Shares { first_tile, share, tile_stride, workers } = found;
                    assert!(workers <= 66 && first_tile.is_multiple_of(workers), "{found:?}");
                    assert!(workers * share >= (tiles - first_tile) * tile_stride, "{found:?}");
                    assert!(tile_stride - k_tiles < share && found.parts() <= 32, "{found:?}");
                    assert!(
                        !is_grouped || (first_tile, tile_stride % share) == (0, 0),
                        "{found:?}"
                    );
                }
            }
        }
    }
}
