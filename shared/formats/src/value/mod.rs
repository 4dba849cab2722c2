//! Single values as text: which types can hold one without loss, and what it is in each.

pub(crate) mod number;
pub(crate) mod time;

use serde::{Deserialize, Serialize};

use crate::{ReadOptions, Type, schema::types::MAX_PRECISION};
use number::{Notation, Number};

/// How a file presents a value, which limits what it may be taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A CSV cell or XML text: anything.
    Cell,
    /// A JSON string: text, or a date or time.
    Quoted,
    /// A JSON number or boolean.
    Literal,
    /// The text of a value that had a type: anything, with bytes in hexadecimal.
    Exact,
    /// A double. A float that prints with the same digits is still another number.
    Double,
}

impl Origin {
    /// How to read this value as a number or boolean, if it may be one.
    pub(crate) fn notation(self, declared: bool, options: &ReadOptions) -> Option<Notation> {
        match self {
            Self::Quoted if !declared => None,
            Self::Literal | Self::Double => {
                Some(Notation { surely_a_number: true, decimal_comma: false })
            }
            Self::Exact => Some(Notation { surely_a_number: declared, decimal_comma: false }),
            _ => Some(Notation {
                surely_a_number: declared,
                decimal_comma: options.has_decimal_comma(),
            }),
        }
    }
}

pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text {
        "true" | "True" | "TRUE" => Some(true),
        "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// The further spellings that a column declared as boolean accepts.
pub(crate) fn declared_boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// The bytes of `\x` and hexadecimal digits.
pub(crate) fn unhex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    text.strip_prefix("\\x")?
        .as_bytes()
        .chunks(2)
        .map(|pair| Some(digit(&pair[0])? << 4 | digit(pair.get(1)?)?))
        .collect()
}

// The bits of `Evidence::candidates`.
const BOOLEAN: u8 = 1;
const LONG: u8 = 1 << 1;
const DOUBLE: u8 = 1 << 2;
const DECIMAL: u8 = 1 << 3;
const DATE: u8 = 1 << 4;
const TIMESTAMP: u8 = 1 << 5;

/// The types that can hold every value seen so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    candidates: u8,
    /// The digits that a decimal would need before its point.
    whole_digits: u8,
    /// And after it.
    scale: u8,
}

impl Evidence {
    pub(crate) const TEXT: Self = Self { candidates: 0, whole_digits: 0, scale: 0 };
    /// The empty string: null in a column of any other type, but a value where there is no other.
    const BLANK: Self = Self { candidates: u8::MAX, whole_digits: 0, scale: 0 };

    /// The types that can hold `text`.
    pub(crate) fn of(text: &str, origin: Origin, options: &ReadOptions) -> Self {
        if options.infer_types { Self::classify(text, origin, options) } else { Self::TEXT }
    }

    /// As [`Self::of`], whether or not the job infers types.
    pub(crate) fn classify(text: &str, origin: Origin, options: &ReadOptions) -> Self {
        let mut evidence = Self::TEXT;
        let text = text.trim_ascii();
        if text.is_empty() && origin == Origin::Cell {
            return Self::BLANK;
        }

        let mut allow = |candidate: u8, fits: bool| {
            if fits {
                evidence.candidates |= candidate;
            }
        };
        if !matches!(origin, Origin::Literal | Origin::Double) {
            let is_number = (options.date_format.is_some() || options.timestamp_format.is_some())
                && text.parse::<f64>().is_ok();
            let may_be_time = !is_number || time::is_time_in_digits(text, options);
            allow(DATE, may_be_time && time::date(text, options).is_some());
            allow(TIMESTAMP, may_be_time && time::Written::parse(text, options).is_some());
        }

        let Some(notation) = origin.notation(false, options) else { return evidence };
        allow(BOOLEAN, boolean(text).is_some());
        allow(
            LONG,
            number::integer(text, notation).is_some() && !number::has_fraction(text, notation),
        );
        allow(DOUBLE, number::double(text, notation).is_some());
        if let Some((whole_digits, scale)) =
            Number::parse(text, notation).and_then(|number| number.decimal_size())
        {
            evidence = Self { candidates: evidence.candidates | DECIMAL, whole_digits, scale };
        }
        evidence
    }

    /// The wider types that hold `text`, which does not fit `ty`. `None` if it is another kind of
    /// value, as a word is among numbers.
    pub(crate) fn beyond(
        ty: &Type,
        text: &str,
        origin: Origin,
        options: &ReadOptions,
    ) -> Option<Self> {
        /// From this many digits on, an integer may be above 2^53.
        const LARGE_DIGITS: u8 = 16;
        let mut evidence = Self::classify(text, origin, options);
        let is_large = evidence.whole_digits >= LARGE_DIGITS && !text.contains(['e', 'E']);
        evidence.candidates &= match ty {
            _ if !text.contains(|c: char| c.is_ascii_digit()) => 0,
            Type::Date => TIMESTAMP,
            _ if !ty.to_arrow()?.is_numeric() => 0,
            _ if is_large => LONG | DECIMAL,
            _ => LONG | DOUBLE | DECIMAL,
        };
        (!evidence.is_text()).then_some(evidence)
    }

    /// For values of a decimal type, which stay exact.
    pub(crate) fn rule_out_double(&mut self) {
        self.candidates &= !DOUBLE;
    }

    /// `ty` if it holds these values, and otherwise the narrowest wider type that does.
    pub(crate) fn type_beyond(self, ty: &Type) -> Option<Type> {
        use Type::{Byte, Date, Decimal, Double, Float, Integer, Long, Short, Timestamp};
        let allows = |candidate| self.candidates & candidate != 0;
        let decimal = |least: u8| {
            let scale = self.scale.max(least);
            (allows(DECIMAL) && self.whole_digits + scale <= MAX_PRECISION)
                .then_some(Decimal(MAX_PRECISION, scale))
        };
        match *ty {
            Date | Timestamp => allows(TIMESTAMP).then_some(Timestamp),
            Byte | Short | Integer | Long if allows(LONG) => Some(Long),
            Byte | Short | Integer | Long | Float | Double if allows(DOUBLE) => Some(Double),
            Byte | Short | Integer | Long | Float | Double => decimal(0),
            Decimal(precision, scale)
                if self.scale <= scale && self.whole_digits <= precision - scale =>
            {
                allows(DECIMAL).then(|| ty.clone())
            }
            Decimal(_, scale) => decimal(scale),
            _ => None,
        }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.candidates &= other.candidates;
        self.whole_digits = self.whole_digits.max(other.whole_digits);
        self.scale = self.scale.max(other.scale);
    }

    pub(crate) fn is_text(self) -> bool {
        self.candidates == 0
    }

    /// The narrowest of the candidates.
    pub(crate) fn best_type(self) -> Type {
        let allows = |candidate| self.candidates & candidate != 0;
        if self.candidates == Self::BLANK.candidates {
            Type::String
        } else if allows(BOOLEAN) {
            Type::Boolean
        } else if allows(DATE) {
            // Before numbers, which a `date_format` of `%Y%m%d` also matches.
            Type::Date
        } else if allows(TIMESTAMP) {
            Type::Timestamp
        } else if allows(LONG) {
            Type::Long
        } else if allows(DOUBLE) {
            Type::Double
        } else if allows(DECIMAL) && self.whole_digits + self.scale <= MAX_PRECISION {
            Type::Decimal(MAX_PRECISION, self.scale)
        } else {
            Type::String
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn type_of(cells: &[&str]) -> String {
        let options = ReadOptions::default();
        let mut seen = Evidence::BLANK;
        for cell in cells {
            seen.merge(Evidence::of(cell, Origin::Cell, &options));
        }
        seen.best_type().to_string()
    }

    #[test]
    fn a_column_takes_the_narrowest_type_that_loses_nothing() {
        let cases: [(&[&str], &str); 10] = [
            (&["1", "-7", "0", ""], "long"),
            (&["1", "2.5", "1.5e-7", "NaN"], "double"),
            (&["1.0", "2.0"], "double"),
            (&["0.30000000000000004", "0.10000000000000001"], "double"),
            (&["1", "18446744073709551615"], "decimal(38,0)"),
            (&["1.5", "9007199254740993"], "decimal(38,1)"),
            (&["true", "FALSE"], "boolean"),
            (&["2026-10-17", "2026/1/5"], "date"),
            (&["2026-10-17", "2026-10-17T09:00:00+09:00"], "timestamp"),
            (&[""], "string"),
        ];
        for (cells, expected) in cases {
            assert_eq!(type_of(cells), expected, "{cells:?}");
        }
    }

    #[test]
    fn codes_that_resemble_numbers_or_dates_stay_text() {
        let long = "9".repeat(39);
        for cell in [
            "0600000",
            "+81312345678",
            "3E5",
            "1F",
            "03/04/2026",
            "1,234",
            "1,5",
            "5.",
            "2026-02-30",
            "1234-5-6",
            "1e999",
            &long,
        ] {
            assert_eq!(type_of(&[cell]), "string", "{cell}");
        }
    }
}
