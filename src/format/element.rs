//! E4M3, E2M1 and E8M0, one value at a time. The SIMD and CUDA kernels match these bit for bit.

use candle_core::DType;

/// The E4M3 code that every non-finite value is encoded as.
pub(crate) const E4M3_NAN: u8 = 0x7f;
/// The one E8M0 code that is not a power of two.
pub(crate) const E8M0_NAN: u8 = 0xff;

/// The number type of a format's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    E4M3,
    /// Two a byte; the even column is the low nibble.
    E2M1,
}

impl Element {
    pub(crate) const fn max(self) -> f32 {
        match self {
            Self::E4M3 => 448.,
            Self::E2M1 => 6.,
        }
    }

    pub(crate) const fn per_byte(self) -> usize {
        match self {
            Self::E4M3 => 1,
            Self::E2M1 => 2,
        }
    }

    pub(crate) const fn dtype(self) -> DType {
        match self {
            Self::E4M3 => DType::F8E4M3,
            Self::E2M1 => DType::U8,
        }
    }

    /// The code of `value / divisor`. A finite value saturates and a non-finite one does not:
    /// it becomes NaN in E4M3, and 0 in E2M1, where the block's scale is NaN instead.
    #[inline(always)]
    pub(crate) fn encode(self, value: f32, divisor: f32) -> u8 {
        let quotient = if value.is_finite() { value / divisor } else { f32::NAN };
        match self {
            Self::E4M3 => encode_e4m3(quotient),
            Self::E2M1 => encode_e2m1(quotient),
        }
    }

    #[inline(always)]
    pub(crate) fn decode(self, code: u8) -> f32 {
        match self {
            Self::E4M3 => decode_e4m3(code),
            Self::E2M1 => decode_e2m1(code),
        }
    }
}

/// Rounds a magnitude to nearest even in a format with `MANTISSA` bits and exponent bias `BIAS`.
#[inline(always)]
fn round_magnitude<const MANTISSA: u32, const BIAS: u32>(magnitude: f32) -> u8 {
    let dropped = 23 - MANTISSA;
    let bits = magnitude.to_bits();
    if bits < (128 - BIAS) << 23 {
        // The last bit of this sum weighs one subnormal step, so the adder does the rounding.
        let anchor = f32::from_bits((128 - BIAS + dropped) << 23);
        return (magnitude + anchor).to_bits() as u8;
    }
    let rounded = bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1);
    ((rounded >> dropped) - ((127 - BIAS) << MANTISSA)) as u8
}

/// Saturates at 448 and rounds to nearest even.
#[inline(always)]
pub(crate) fn encode_e4m3(value: f32) -> u8 {
    let sign = (value.to_bits() >> 24) as u8 & 0x80;
    let code = sign | round_magnitude::<3, 7>(value.abs().min(Element::E4M3.max()));
    if value.is_nan() { E4M3_NAN } else { code }
}

/// Saturates at 6 and rounds to nearest even. NaN gives 0.
#[inline(always)]
pub(crate) fn encode_e2m1(value: f32) -> u8 {
    let sign = (value.to_bits() >> 28) as u8 & 0x8;
    let code = sign | round_magnitude::<1, 1>(value.abs().min(Element::E2M1.max()));
    if value.is_nan() { 0 } else { code }
}

#[inline(always)]
pub(crate) fn decode_e4m3(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        E4M3_NAN => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) / 512.,
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    f32::from_bits(magnitude.to_bits() | u32::from(code & 0x80) << 24)
}

/// Decodes the low nibble.
#[inline(always)]
pub(crate) fn decode_e2m1(code: u8) -> f32 {
    const MAGNITUDES: [f32; 8] = [0., 0.5, 1., 1.5, 2., 3., 4., 6.];
    f32::from_bits(MAGNITUDES[usize::from(code & 7)].to_bits() | u32::from(code & 8) << 28)
}

#[inline(always)]
pub(crate) fn decode_e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.,
        E8M0_NAN => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use float8::F8E4M3;

    #[test]
    fn e4m3_agrees_with_the_float8_crate() {
        for code in 0..=u8::MAX {
            let (ours, theirs) = (decode_e4m3(code), F8E4M3::from_bits(code).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
        // Every BF16 number and its two F32 neighbours: all ties, and both sides of each.
        for high in 0..=u32::from(u16::MAX) {
            for bits in [(high << 16).wrapping_sub(1), high << 16, (high << 16) + 1] {
                let value = f32::from_bits(bits);
                if value.is_finite() {
                    let expected = F8E4M3::from_f32(value.clamp(-448., 448.)).to_bits();
                    assert_eq!(encode_e4m3(value), expected, "{value:e}");
                }
            }
        }
    }

    #[test]
    fn e2m1_ties_go_to_even() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5., 100.];
        for (tie, rounded) in ties.into_iter().zip([0., 1., 1., 2., 2., 4., 4., 6.]) {
            assert_eq!(decode_e2m1(encode_e2m1(tie)), rounded);
            assert_eq!(decode_e2m1(encode_e2m1(-tie)), -rounded);
        }
    }

    #[test]
    fn e8m0_edge_codes() {
        assert_eq!(f64::from(decode_e8m0(0)), 2f64.powi(-127));
        assert_eq!(decode_e8m0(134), 128.);
        assert!(decode_e8m0(255).is_nan());
    }
}
