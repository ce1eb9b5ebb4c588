//! Looks for cliffs in the times of one sweep.

use super::Batch;

/// Fewer tokens may take this much longer than more.
const FEWER_TOKENS: f64 = 1.1;
/// Skewed routing may take this much longer than uniform routing.
const SKEW: f64 = 1.3;

pub fn verdict(times: &[(Batch, f64)]) -> String {
    let uniform = || times.iter().filter(|(batch, _)| !batch.skewed);
    let cliff = |&(Batch { tokens, skewed }, us): &(Batch, f64)| {
        let is_rival = |other: usize| if skewed { other == tokens } else { other > tokens };
        let rivals = uniform().filter(|(other, _)| is_rival(other.tokens));
        let (rival, rival_us) = rivals.min_by(|a, b| a.1.total_cmp(&b.1))?;
        let (ratio, kind) = (us / rival_us, if skewed { " skewed" } else { "" });
        (ratio > if skewed { SKEW } else { FEWER_TOKENS })
            .then(|| format!("{tokens}{kind} takes {ratio:.2} x the time of {}", rival.tokens))
    };
    match times.iter().filter_map(cliff).collect::<Vec<_>>() {
        cliffs if cliffs.is_empty() => "no cliffs".into(),
        cliffs => format!("CLIFFS: {}", cliffs.join("; ")),
    }
}
