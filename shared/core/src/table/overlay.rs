//! Fetching what a table says of a data file's rows and fields.

use std::sync::Arc;

use arrow::{array::AsArray, datatypes::Int64Type};
use futures::{StreamExt, TryStreamExt, stream};
use lakemark_formats::{FieldNames, Overlay, ParquetFile};

use super::read::without_remedy;
use crate::{Error, ErrorKind, Result, model::Deletes, ports::FileIo};

const CONCURRENT_READS: usize = 8;
const PATH: &str = "file_path";
const POSITION: &str = "pos";

/// Without `deletes` it takes no request.
pub(crate) async fn overlay(
    io: &FileIo,
    names: Option<Arc<FieldNames>>,
    deletes: Option<&Deletes>,
) -> Result<Overlay> {
    let Some(Deletes { of, files }) = deletes else {
        return Ok(Overlay { names, ..Overlay::default() });
    };
    let reads: Vec<_> =
        files.iter().map(|(location, size)| positions(io, location, *size, of)).collect();
    let mut deleted: Vec<_> = stream::iter(reads).buffered(CONCURRENT_READS).try_concat().await?;
    deleted.sort_unstable();
    deleted.dedup();
    Ok(Overlay { names, deleted: deleted.into() })
}

/// The rows that the delete file at `location` deletes from the data file with this `path`.
async fn positions(io: &FileIo, location: &str, size: u64, path: &str) -> Result<Vec<u64>> {
    let (input, path) = (io.data_file(location.to_owned(), size).await?, path.to_owned());
    let read = move || {
        let search = || {
            let columns = [PATH, POSITION].map(str::to_owned);
            let mut file =
                ParquetFile::open(input.clone(), Some(&columns)).map_err(without_remedy)?;
            let mut deleted = Vec::new();
            while let Some(rows) = file.next_batch().map_err(without_remedy)? {
                let paths = rows.column_by_name(PATH).and_then(|it| it.as_string_opt::<i32>());
                let numbers =
                    rows.column_by_name(POSITION).and_then(|it| it.as_primitive_opt::<Int64Type>());
                let (paths, numbers) = paths
                    .zip(numbers)
                    .ok_or_else(|| Error::content("it lacks its paths or positions"))?;
                let own = paths.iter().zip(numbers.values()).filter(|(its, _)| *its == Some(&path));
                deleted.extend(own.map(|(_, number)| number.cast_unsigned()));
            }
            Ok(deleted)
        };
        search().map_err(|error| input.explain(error))
    };
    io.compute.run(read).await.map_err(|error| match error.kind() {
        ErrorKind::Content | ErrorKind::Changed => Error::blocked(format!(
            "the delete file {location} cannot be read: {error}. Restore it from a backup"
        )),
        _ => error,
    })
}
