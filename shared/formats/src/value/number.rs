//! Numbers, read exactly: a conversion that would change the value yields `None`.

use std::ops::Range;

use crate::schema::types::MAX_PRECISION;

/// The most digits that every double keeps.
const SAFE_DOUBLE_DIGITS: u32 = 15;
/// The most digits that any double needs.
const MAX_DOUBLE_DIGITS: u32 = 17;
/// The powers of ten that a double holds exactly.
const POWERS_OF_TEN: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16,
    1e17, 1e18, 1e19, 1e20, 1e21, 1e22,
];

/// Which spellings of a number are accepted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notation {
    /// The file or the config says that this is a number, so `007`, `+81` and `3E5` are no codes.
    pub(crate) surely_a_number: bool,
    pub(crate) decimal_comma: bool,
}

/// `digits × 10^exponent`, with the digits as written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Number {
    negative: bool,
    digits: u128,
    exponent: i32,
}

impl Number {
    pub(crate) fn parse(text: &str, notation: Notation) -> Option<Self> {
        let (negative, unsigned) = match text.as_bytes() {
            [b'-', rest @ ..] => (true, rest),
            [b'+', rest @ ..] if notation.surely_a_number => (false, rest),
            rest => (false, rest),
        };
        let (mantissa, power) = split_at_first(unsigned, |byte| byte == b'e' || byte == b'E');
        let point = if notation.decimal_comma { b',' } else { b'.' };
        let (whole, fraction) = split_at_first(mantissa, |byte| byte == point);

        let grouped = notation.decimal_comma && is_grouped(whole);
        let bare_exponent = fraction.is_none()
            && power.is_some_and(|power| power.first().is_some_and(u8::is_ascii_digit));
        let like_a_code = (whole.len() > 1 && whole[0] == b'0') || bare_exponent;
        if fraction.unwrap_or(whole).is_empty() || (like_a_code && !notation.surely_a_number) {
            return None;
        }

        let fraction = fraction.unwrap_or_default();
        let mut digits = 0u128;
        for byte in whole.iter().filter(|&&byte| !(grouped && byte == b'.')).chain(fraction) {
            digits = digits.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into())?;
        }
        let power: i16 = power.map_or(Some(0), |power| str::from_utf8(power).ok()?.parse().ok())?;
        Some(Self {
            negative,
            digits,
            exponent: i32::from(power) - i32::try_from(fraction.len()).ok()?,
        })
    }

    /// The digits that a decimal needs before and after its point.
    pub(crate) fn decimal_size(self) -> Option<(u8, u8)> {
        let whole = (self.digit_count().cast_signed() + self.exponent).max(0);
        let scale = (-self.exponent).max(0);
        (whole + scale <= MAX_PRECISION.into())
            .then_some((u8::try_from(whole).ok()?, u8::try_from(scale).ok()?))
    }

    /// The value in units of `10^-scale`.
    pub(crate) fn scaled(self, precision: u8, scale: u8) -> Option<i128> {
        let Self { negative, digits, exponent } =
            if self.exponent + i32::from(scale) < 0 { self.reduced() } else { self };
        let shift =
            if digits == 0 { 0 } else { u32::try_from(exponent + i32::from(scale)).ok()? };
        let units = digits
            .checked_mul(10u128.checked_pow(shift)?)
            .filter(|&units| units < 10u128.pow(precision.into()))?;
        Some(if negative { -units.cast_signed() } else { units.cast_signed() })
    }

    fn to_double(self) -> Option<f64> {
        let number = self.reduced();
        let count = number.digit_count();
        let magnitude = match POWERS_OF_TEN.get(number.exponent.unsigned_abs() as usize) {
            // Both operands are exact, so one rounding gives the nearest double.
            Some(power) if count <= SAFE_DOUBLE_DIGITS && number.exponent < 0 => {
                number.digits as u64 as f64 / power
            }
            Some(power) if count <= SAFE_DOUBLE_DIGITS => number.digits as u64 as f64 * power,
            _ if count > MAX_DOUBLE_DIGITS => return None,
            _ => {
                let nearest: f64 = format!("{}e{}", number.digits, number.exponent).parse().ok()?;
                let decimals = count.saturating_sub(1) as usize;
                let survives = number.is_printed_as(&format!("{nearest:e}"))
                    || number.is_printed_as(&format!("{nearest:.decimals$e}"));
                survives.then_some(nearest)?
            }
        };
        Some(if number.negative { -magnitude } else { magnitude })
    }

    /// Whether `text` has the same value, but for its sign.
    fn is_printed_as(self, text: &str) -> bool {
        let printed = Self::parse(text, Notation { surely_a_number: true, decimal_comma: false });
        printed.is_some_and(|printed| {
            Self { negative: self.negative, ..printed }.reduced() == self.reduced()
        })
    }

    /// The same value without trailing zeros.
    fn reduced(mut self) -> Self {
        if self.digits == 0 {
            self.exponent = 0;
        }
        while self.digits != 0 && self.digits.is_multiple_of(10) {
            self.digits /= 10;
            self.exponent += 1;
        }
        self
    }

    fn digit_count(self) -> u32 {
        self.digits.checked_ilog10().map_or(0, |log| log + 1)
    }
}

fn split_at_first(bytes: &[u8], is_separator: impl Fn(u8) -> bool) -> (&[u8], Option<&[u8]>) {
    match bytes.iter().position(|&byte| is_separator(byte)) {
        Some(at) => (&bytes[..at], Some(&bytes[at + 1..])),
        None => (bytes, None),
    }
}

/// Whether dots divide `whole` into thousands, as in `1.234.567`. Nobody writes 500 as `0.500`.
fn is_grouped(whole: &[u8]) -> bool {
    let mut groups = whole.split(|&byte| byte == b'.');
    groups.next().is_some_and(|first| matches!(first, [b'1'..=b'9', rest @ ..] if rest.len() < 3))
        && groups.all(|group| group.len() == 3)
}

/// What a cell shows of the decimal mark that its writer uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Separator {
    /// It has only digits.
    Absent,
    /// As in `12.000`.
    Either,
    /// As in `1.5`.
    Point,
    /// As in `19,47` or `1.234.567`.
    Comma,
    /// It is no number, or one such as `1,234` that is read as text either way.
    Other,
}

pub(crate) fn separator(text: &str) -> Separator {
    let bytes = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let Some(first_mark) = bytes.iter().position(|byte| !byte.is_ascii_digit()) else {
        return Separator::Absent;
    };
    let are_digits = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
    let is_in_thousands =
        |whole: &[u8]| is_grouped(whole) && whole.split(|&byte| byte == b'.').all(are_digits);
    match (bytes[first_mark], split_at_first(bytes, |byte| byte == b',')) {
        (b'.', (whole, None)) if !is_in_thousands(whole) => Separator::Point,
        (b'.', (whole, None)) if whole.len() == first_mark + 4 => Separator::Either,
        // An IP address has such groups too.
        (b'.', (whole, None)) if whole.len() == first_mark + 8 => Separator::Comma,
        (b'.', (whole, Some(decimals))) if is_in_thousands(whole) && are_digits(decimals) => {
            Separator::Comma
        }
        (b',', (whole, Some(decimals)))
            if are_digits(whole)
                && are_digits(decimals)
                && (decimals.len() != 3 || whole == b"0") =>
        {
            Separator::Comma
        }
        _ => Separator::Other,
    }
}

/// The usual number, short and with no exponent, as its sign, its digits and the count of its
/// decimals.
#[inline]
fn plain(text: &str) -> Option<(bool, u64, usize)> {
    let (negative, bytes) =
        text.as_bytes().strip_prefix(b"-").map_or((false, text.as_bytes()), |rest| (true, rest));
    if !matches!(bytes, [b'1'..=b'9', ..] | [b'0'] | [b'0', b'.', ..])
        || bytes.len() > SAFE_DOUBLE_DIGITS as usize
    {
        return None;
    }
    let (mut digits, mut decimals) = (0, 0);
    for (at, &byte) in bytes.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if decimals == 0 && at + 1 < bytes.len() => decimals = bytes.len() - at - 1,
            _ => return None,
        }
    }
    Some((negative, digits, decimals))
}

/// Whether a number is written with a point or an exponent, as `5.0` is, which speaks for a column
/// of doubles.
pub(crate) fn has_fraction(text: &str, notation: Notation) -> bool {
    text.contains([if notation.decimal_comma { ',' } else { '.' }, 'e', 'E'])
}

const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

/// The up to 8 bytes at `span`, with zeros in front, unless they start with a needless zero.
#[inline(always)]
fn short_word(text: &[u8], span: Range<usize>) -> Option<u64> {
    if !(1..=8).contains(&span.len()) {
        return None;
    }
    let word = u64::from_le_bytes(*text[..span.end].last_chunk()?);
    let own = u64::MAX << (8 * (8 - span.len()));
    let is_padded = text[span.start] == b'0' && span.len() > 1 && text[span.start + 1] != b'.';
    (!is_padded).then_some(word & own | ZEROS & !own)
}

/// The value of 8 digits, by three multiplications and with no branch on their number.
#[inline(always)]
fn eight_digits(word: u64) -> Option<u64> {
    let digits = word ^ ZEROS;
    let pairs = (digits.wrapping_mul(10).wrapping_add(digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100).wrapping_add(pairs >> 16)) & 0x0000_ffff_0000_ffff;
    let are_digits =
        (digits | digits.wrapping_add(0x7676_7676_7676_7676)) & 0x8080_8080_8080_8080 == 0;
    are_digits.then_some(fours.wrapping_mul(10_000).wrapping_add(fours >> 32) & 0xffff_ffff)
}

/// [`plain_integer`] of `text[span]`, for those that are short and not negative.
#[inline(always)]
pub(crate) fn short_integer(text: &[u8], span: Range<usize>) -> Option<i64> {
    eight_digits(short_word(text, span)?).map(u64::cast_signed)
}

/// [`plain_double`] of `text[span]`, for those that are short, not negative, and have a point.
#[inline(always)]
pub(crate) fn short_double(text: &[u8], span: Range<usize>) -> Option<f64> {
    let word = short_word(text, span.clone())?;
    // Of the digits and the point, only the point lacks this bit.
    let place = (!word & 0x1010_1010_1010_1010).trailing_zeros() as usize / 8;
    if place >= 7 || place + span.len() <= 8 || (word >> (8 * place)) as u8 != b'.' {
        return None;
    }
    let before = (1 << (8 * place)) - 1;
    let digits = eight_digits((word & before) << 8 | word & !before << 8 | u64::from(b'0'))?;
    Some(digits.cast_signed() as f64 / POWERS_OF_TEN[7 - place])
}

#[inline]
pub(crate) fn plain_integer(text: &str) -> Option<i64> {
    let (negative, digits, _) = plain(text).filter(|(.., decimals)| *decimals == 0)?;
    Some(if negative { -digits.cast_signed() } else { digits.cast_signed() })
}

#[inline]
pub(crate) fn plain_double(text: &str) -> Option<f64> {
    let (negative, digits, decimals) = plain(text)?;
    let magnitude = digits.cast_signed() as f64 / POWERS_OF_TEN[decimals];
    Some(if negative { -magnitude } else { magnitude })
}

/// A whole number, however it is written: `5.0` fits a column of integers.
#[inline]
pub(crate) fn integer(text: &str, notation: Notation) -> Option<i64> {
    plain_integer(text)
        .or_else(|| Number::parse(text, notation)?.scaled(MAX_PRECISION, 0)?.try_into().ok())
}

/// A double that, printed to as many digits as were written, gives those digits back.
#[inline]
pub(crate) fn double(text: &str, notation: Notation) -> Option<f64> {
    match plain_double(text) {
        Some(value) if !notation.decimal_comma => Some(value),
        _ => match text {
            "NaN" => Some(f64::NAN),
            "Infinity" | "inf" => Some(f64::INFINITY),
            "-Infinity" | "-inf" => Some(f64::NEG_INFINITY),
            _ => Number::parse(text, notation)?.to_double(),
        },
    }
}

/// The float that is the same number.
pub(crate) fn exact_float(wide: f64) -> Option<f32> {
    Some(wide as f32).filter(|narrow| wide.is_nan() || f64::from(*narrow) == wide)
}

/// A float that is exactly the double, or that gives back the digits that were written.
pub(crate) fn float(text: &str, notation: Notation) -> Option<f32> {
    let wide = double(text, notation)?;
    let narrow = wide as f32;
    let survives = || {
        Number::parse(text, notation)
            .is_some_and(|number| number.is_printed_as(&format!("{narrow:e}")))
    };
    exact_float(wide).or_else(|| survives().then_some(narrow))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CELL: Notation = Notation { surely_a_number: false, decimal_comma: false };
    const COMMA: Notation = Notation { surely_a_number: false, decimal_comma: true };

    #[test]
    fn every_double_reads_back_from_its_shortest_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let any = f64::from_bits(rng.u64(..));
            let money = f64::from(rng.i32(..)) / 100.0;
            for (value, text) in [(any, format!("{any:e}")), (money, money.to_string())] {
                let read = double(&text, Notation { surely_a_number: true, ..CELL }).unwrap();
                assert!(read == value || (read.is_nan() && value.is_nan()), "{text}");
            }
        }
    }

    #[test]
    fn integers_reach_both_ends_of_their_range() {
        assert_eq!(integer("-9223372036854775808", CELL), Some(i64::MIN));
        assert_eq!(integer("9223372036854775807", CELL), Some(i64::MAX));
        assert_eq!(integer("9223372036854775808", CELL), None);
        assert_eq!(integer("1.5", CELL), None);
    }

    #[test]
    fn short_numbers_read_as_they_do_digit_by_digit() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut taken = 0;
        for _ in 0..100_000 {
            let cell: String = (0..rng.usize(..10))
                .map(|_| {
                    rng.choice("0123456789012345678900..-/:e é".chars().collect::<Vec<_>>())
                        .unwrap()
                })
                .collect();
            let text = format!("1.5,9999{cell}");
            let integer = short_integer(text.as_bytes(), 8..text.len());
            let double = short_double(text.as_bytes(), 8..text.len());
            assert!(
                integer.is_none_or(|value| plain_integer(&cell) == Some(value))
                    && double.is_none_or(|value| plain_double(&cell) == Some(value)),
                "{cell}"
            );
            taken += usize::from(integer.is_some()) + usize::from(double.is_some());
        }
        assert!(taken > 20_000, "{taken}");
    }

    #[test]
    fn a_decimal_never_rounds() {
        let scaled = |text| Number::parse(text, CELL).unwrap().scaled(5, 2);
        assert_eq!(
            ["-1.5", "1.230", "1.234", "1000"].map(scaled),
            [Some(-150), Some(123), None, None]
        );
    }

    #[test]
    fn a_decimal_comma_makes_dots_thousands() {
        assert_eq!(
            ["1,5", "1.234,5", "1.234", "1.5"].map(|text| double(text, COMMA)),
            [Some(1.5), Some(1234.5), Some(1234.0), None]
        );
    }
}
