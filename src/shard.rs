//! One rank's share of an axis.

use candle_core::{Result, bail};
use std::ops::Range;

/// One of `world` shares. The default is the whole.
///
/// ```
/// let shard = candle_fp8::Shard::new(3, 8)?;
/// assert_eq!((shard.rank(), shard.world()), (3, 8));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    rank: usize,
    world: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Shard {
    /// The only share of one.
    pub const WHOLE: Self = Self { rank: 0, world: 1 };

    /// Share `rank` of `world`, counted from 0.
    pub fn new(rank: usize, world: usize) -> Result<Self> {
        if rank >= world {
            bail!("rank {rank} of {world}; expected a rank below the number of ranks")
        }
        Ok(Self { rank, world })
    }

    /// Which share this is.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many shares there are.
    pub fn world(self) -> usize {
        self.world
    }

    /// This rank's part of `total` things, where all parts are one multiple of `unit`.
    pub(crate) fn equal_part(
        self,
        total: usize,
        unit: usize,
        things: &str,
    ) -> Result<Range<usize>> {
        let works = |world: &usize| {
            *world == 1 || total.is_multiple_of(*world) && (total / world).is_multiple_of(unit)
        };
        if !works(&self.world) {
            let counts: Vec<usize> = (1..=total.min(1024)).filter(works).collect();
            let blocks =
                if unit > 1 { format!(" in whole blocks of {unit}") } else { String::new() };
            bail!(
                "{} ranks cannot share {total} {things} equally{blocks}; \
                 rank counts that work: {counts:?}",
                self.world
            )
        }
        let size = total / self.world;
        Ok(self.rank * size..(self.rank + 1) * size)
    }

    /// This rank's part of `total` things, dealt in runs of `unit`. Parts differ by one run at most.
    pub(crate) fn balanced_part(
        self,
        total: usize,
        unit: usize,
        things: &str,
    ) -> Result<Range<usize>> {
        let runs = total.div_ceil(unit);
        if self.world > runs {
            let world = self.world;
            bail!("{world} ranks cannot share {total} {things}; rank counts that work: 1 to {runs}")
        }
        let start = |rank: usize| (runs * rank / self.world * unit).min(total);
        Ok(start(self.rank)..start(self.rank + 1))
    }
}
