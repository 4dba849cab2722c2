//! Seeded properties of the readers and the writer.

#![cfg(test)]

mod copying;
mod encoding;
mod fuzz;
mod guesses;
mod round_trip;

use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use lakemark_formats::{
    BadContent, Findings, Position, ReadOptions, Reader, Schema, Shape, SourceFile,
};

/// What a first load makes of a file.
struct Loaded {
    batches: Vec<RecordBatch>,
    /// Its warnings, or why it would be held.
    verdict: Result<Vec<String>, BadContent>,
}

/// With `resumes`, each chunk is read by a new reader.
fn read(
    name: &str,
    bytes: &[u8],
    options: ReadOptions,
    resumes: bool,
) -> Result<Loaded, BadContent> {
    let file = Arc::new(SourceFile {
        overlay: Default::default(),
        folder_bytes: usize::MAX,
        name: name.to_owned(),
        supplied: Vec::new(),
        options: Arc::new(options),
    });
    let open = |from: Option<Position>| {
        let mut reader =
            Reader::open(file.clone(), Arc::new(Bytes::copy_from_slice(bytes)), Arc::default())?;
        from.iter().try_for_each(|position| reader.resume(position)).map(|()| reader)
    };
    let mut reader = open(None)?;
    let mut chunks = Vec::new();
    let mut shape = Shape::default();
    while let Some(chunk) = reader.next_chunk()? {
        chunk.observe(&mut shape)?;
        if resumes {
            reader = open(Some(chunk.end()))?;
        }
        chunks.push(chunk);
    }
    let schema = Schema::default().extended(&shape, &file.options)?;
    let mut findings = Findings::default();
    let mut batches = Vec::new();
    for chunk in chunks {
        let decoded = chunk.decode(&schema)?;
        findings.merge(decoded.findings);
        batches.push(decoded.batch);
    }
    let notes = reader.description().notes.clone();
    let verdict = findings.verdict(&file.options).map(|warnings| [notes, warnings].concat());
    Ok(Loaded { batches, verdict })
}
