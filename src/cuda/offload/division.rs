//! Divides a budget of GPU memory among layers, as a pure function of their sizes.

#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Layers whose experts are alike have one pool of slots, and share its staging buffers.
    pub pool: usize,
    pub routed: usize,
    pub shared: usize,
    pub expert_bytes: usize,
}

#[derive(Debug, PartialEq)]
pub(super) struct Division {
    /// For each layer, the slots that keep routed experts from one call to the next.
    pub cache_slots: Vec<usize>,
    /// With two staging buffers, one layer's experts can arrive while the layer before it runs.
    pub buffers: usize,
}

impl Division {
    /// The most that `budget` holds, with an equal share of each layer. Otherwise the least budget.
    pub fn new(layers: &[Demand], budget: usize) -> Result<Self, usize> {
        let least = || Self { cache_slots: vec![0; layers.len()], buffers: 1 }.bytes(layers);
        let with_buffers = |buffers| Self::with_buffers(layers, budget, buffers);
        with_buffers(2).or_else(|| with_buffers(1)).ok_or_else(least)
    }

    fn with_buffers(layers: &[Demand], budget: usize, buffers: usize) -> Option<Self> {
        let cache_slots = layers.iter().map(|layer| layer.routed).collect();
        let mut division = Self { cache_slots, buffers };
        while division.bytes(layers) > budget {
            let slots = division.cache_slots.iter_mut().zip(layers);
            let share = |slots: usize, layer: &Demand| ((slots as u64) << 32) / layer.routed as u64;
            let (fullest, _) = slots.max_by_key(|(slots, layer)| share(**slots, layer))?;
            *fullest = fullest.checked_sub(1)?;
        }
        Some(division)
    }

    /// The slots of one staging buffer: enough for a call that uses every expert.
    pub fn staging_slots(&self, layers: &[Demand], pool: usize) -> usize {
        let of_pool = layers.iter().zip(&self.cache_slots).filter(|(layer, _)| layer.pool == pool);
        of_pool.map(|(layer, slots)| layer.routed - slots).max().unwrap_or(0)
    }

    pub fn bytes(&self, layers: &[Demand]) -> usize {
        let bytes = |(index, layer): (usize, &Demand)| {
            let is_first = layers.iter().position(|other| other.pool == layer.pool) == Some(index);
            let staging = if is_first { self.staging_slots(layers, layer.pool) } else { 0 };
            (self.cache_slots[index] + layer.shared + self.buffers * staging) * layer.expert_bytes
        };
        layers.iter().enumerate().map(bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYER: Demand = Demand { pool: 0, routed: 8, shared: 0, expert_bytes: 10 };

    #[test]
    fn the_cache_takes_what_staging_leaves() {
        let divide =
            |budget| Division::new(&[LAYER; 4], budget).map(|d| (d.cache_slots, d.buffers));
        assert_eq!(divide(79), Err(80));
        assert_eq!(divide(80), Ok((vec![0; 4], 1)));
        assert_eq!(divide(150), Ok((vec![3, 2, 2, 2], 1)));
        assert_eq!(divide(260), Ok((vec![5; 4], 2)));
        assert_eq!(divide(320), Ok((vec![8; 4], 2)));
    }

    #[test]
    fn unlike_layers_stay_within_every_budget() {
        let wide = Demand { pool: 1, routed: 3, shared: 1, expert_bytes: 25 };
        let layers = [LAYER, wide, LAYER, wide, LAYER];
        assert_eq!(Division::new(&layers, 204), Err(80 + 75 + 2 * 25));
        for budget in 205..500 {
            let bytes = Division::new(&layers, budget).map(|division| division.bytes(&layers));
            assert!(bytes.is_ok_and(|bytes| bytes <= budget && bytes + 50 > budget.min(440)));
        }
    }
}
