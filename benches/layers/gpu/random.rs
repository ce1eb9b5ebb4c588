//! Linear layers of random shapes, which no kernel was tuned for.

use super::data::Scheme;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const CASES: usize = 48;
/// Below this, launches and not the shape decide a case's time.
const LEAST_FLOOR_US: f64 = 20.;

/// The shape `(n, k)`, the scheme and the tokens of each. Sizes are uniform in their logarithms.
pub fn cases(seed: u64, schemes: &[Scheme]) -> Vec<((usize, usize), Scheme, usize)> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let draw = |_| {
        let mut between =
            |least: f64, most: f64| rng.random_range(least.ln()..=most.ln()).exp().round() as usize;
        let shape = (128 * between(8., 256.), 128 * between(8., 256.));
        let tokens = between(1., 8192.);
        Some((shape, *schemes.choose(&mut rng)?, tokens))
    };
    (0..CASES).filter_map(draw).collect()
}

/// `times` has the time and the floor of each case.
pub fn summary(times: &[(f64, f64)]) -> Option<String> {
    let long = times.iter().filter(|(_, floor)| *floor > LEAST_FLOOR_US);
    let ratios: Vec<f64> = long.map(|(us, floor)| us / floor).collect();
    let worst = ratios.iter().copied().reduce(f64::max)?;
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    Some(format!(
        "{} random cases have a floor over {LEAST_FLOOR_US} µs. They take {mean:.2} x their floor \
         in the geometric mean, and {worst:.2} x at worst",
        ratios.len()
    ))
}
