//! Strings that are too varied for a dictionary.

use std::{collections::VecDeque, iter};

use arrow::array::Array;
use parquet::{basic::Encoding, errors::Result, file::statistics::Statistics};

use super::{
    bits,
    pages::Pages,
    strings::{Piece, common_prefix, spans, statistics},
};
use crate::Encodings;

/// Writes each page as `DELTA_BYTE_ARRAY`: how much each string shares with the one before, the
/// lengths of the rests, and their bytes.
///
/// Where little is shared, nothing is. `DELTA_LENGTH_BYTE_ARRAY` would say that more briefly, but
/// Spark reads it only since 3.4. Under [`Encodings::Plain`], each string follows its length.
pub(super) fn write_in_full(
    pieces: &[Piece],
    total: usize,
    encodings: Encodings,
    pages: &mut Pages,
) -> Result<Statistics> {
    let mut texts: Vec<&[u8]> = Vec::with_capacity(total);
    for piece in pieces {
        match *piece {
            Piece::Each(array) => texts.extend(spans(array).map(|span| &array.value_data()[span])),
            Piece::Repeated(text, count) => texts.extend(iter::repeat_n(text, count)),
        }
    }

    let bytes: usize = texts.iter().map(|text| text.len()).sum();
    if encodings == Encodings::Plain {
        pages.data(Encoding::PLAIN, bytes + 4 * total, |range, body| {
            for text in &texts[range] {
                body.extend_from_slice(&(text.len() as u32).to_le_bytes());
                body.extend_from_slice(text);
            }
        })?;
        return Ok(statistics(&texts, pages));
    }

    let mut joined = Joined::of(pieces, bytes);
    pages.data(Encoding::DELTA_BYTE_ARRAY, bytes, |range, body| {
        let page = &texts[range];
        let mut lengths: Vec<_> = page.iter().map(|text| text.len() as i64).collect();
        let runs = joined.as_mut().map(|joined| joined.take(lengths.iter().sum::<i64>() as usize));
        if !shares_prefixes(page) {
            bits::zero_deltas(page.len(), body);
            bits::deltas::<4>(&lengths, body);
            return runs
                .as_deref()
                .unwrap_or(page)
                .iter()
                .for_each(|run| body.extend_from_slice(run));
        }

        let mut shared = vec![0; page.len()];
        for ((pair, shared), length) in page.windows(2).zip(&mut shared[1..]).zip(&mut lengths[1..])
        {
            *shared = common_prefix(pair[0], pair[1]) as i64;
            *length -= *shared;
        }
        bits::deltas::<4>(&shared, body);
        bits::deltas::<4>(&lengths, body);
        write_ends(page, &lengths, body);
    })?;
    Ok(statistics(&texts, pages))
}

/// The bytes of all the strings, one array's at a time, which is quicker to copy than each string.
struct Joined<'a>(VecDeque<&'a [u8]>);

impl<'a> Joined<'a> {
    /// `None` unless the arrays hold just the strings' `bytes`. A null may cover others.
    fn of(pieces: &[Piece<'a>], bytes: usize) -> Option<Self> {
        let content = |piece: &Piece<'a>| {
            let Piece::Each(array) = *piece else { return None };
            let offsets = array.value_offsets();
            Some(&array.value_data()[offsets[0] as usize..offsets[array.len()] as usize])
        };
        let runs: VecDeque<_> = pieces.iter().map(content).collect::<Option<_>>()?;
        (runs.iter().map(|run| run.len()).sum::<usize>() == bytes).then_some(Self(runs))
    }

    fn take(&mut self, mut bytes: usize) -> Vec<&'a [u8]> {
        let mut taken = Vec::new();
        while bytes > 0
            && let Some(run) = self.0.pop_front()
        {
            let (start, rest) = run.split_at(bytes.min(run.len()));
            bytes -= start.len();
            taken.push(start);
            if !rest.is_empty() {
                self.0.push_front(rest);
            }
        }
        taken
    }
}

/// Appends the last so many bytes of each text. They are filled in from the back, so that a copy of
/// fixed length, which needs no call, spills only over bytes that are yet to be written.
fn write_ends(texts: &[&[u8]], lengths: &[i64], body: &mut Vec<u8>) {
    const COPIED: usize = 8;
    let start = body.len();
    body.resize(start + lengths.iter().sum::<i64>() as usize, 0);
    let mut rest = &mut body[start..];
    for (text, &length) in texts.iter().zip(lengths).rev() {
        let (length, room) = (length as usize, rest.len());
        match (text.last_chunk::<COPIED>(), rest.last_chunk_mut()) {
            (Some(end), Some(place)) if length <= COPIED => *place = *end,
            _ => rest[room - length..].copy_from_slice(&text[text.len() - length..]),
        }
        rest = &mut rest[..room - length];
    }
}

/// Whether the first strings of `page` share more than a third of their bytes with their neighbours,
/// as keys in order and paths do.
fn shares_prefixes(page: &[&[u8]]) -> bool {
    const SAMPLE: usize = 64;
    let pairs = || page.windows(2).take(SAMPLE);
    let shared: usize = pairs().map(|pair| common_prefix(pair[0], pair[1])).sum();
    shared * 3 > pairs().map(|pair| pair[1].len()).sum()
}
