//! Opening a file, whatever is in it, as a series of chunks that any core can decode.

use std::{io::Read, mem, sync::Arc};

use bytes::Bytes;
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use serde::{Deserialize, Serialize};

use crate::{
    BadContent, Chunk, Compression, Dialect, Format, Glob, Input, Overlay, ReadOptions, Schema,
    archive::{self, Archive, Member, Tar, zip},
    chunk::Content,
    csv::{CsvReader, Quoting},
    detect::{format_extension, text_format},
    input::{Sequential, Stream, peek},
    json::{JsonReader, Place},
    limits,
    log::LogReader,
    text::{Mark, Text},
    typed::{self, Target, TypedReader},
    workbook::{Kind, Workbook},
    xml::{self, XmlReader},
};

/// How much of a stream is looked at for a signature.
const MAGIC_BYTES: usize = 256;
const TAR_HEADER_BYTES: u64 = 512;
/// How much text is looked at to tell its format.
const SNIFF_BYTES: usize = 4096;

/// One file and how to read it.
#[derive(Clone)]
pub struct SourceFile {
    /// Only a hint at the format; the content decides.
    pub name: String,
    /// Columns with one value for the whole file, used where it has no column of that name.
    pub supplied: Vec<(String, Option<String>)>,
    /// The room that the table's paths leave for the partition folders of a row.
    pub folder_bytes: usize,
    /// See [`ReadOptions`].
    pub options: Arc<ReadOptions>,
    /// For a Parquet file that belongs to a table.
    pub overlay: Overlay,
}

/// What a file turned out to be.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Description {
    /// `None` for an empty file.
    pub format: Option<Format>,
    /// Outermost first.
    pub compression: Vec<Compression>,
    /// For text formats.
    pub encoding: Option<&'static str>,
    /// For delimited text.
    pub dialect: Option<Dialect>,
    /// Whether delimited text has a header.
    pub header: Option<bool>,
    /// The names of delimited text's columns.
    #[serde(skip)]
    pub names: Vec<String>,
    /// For XML.
    pub row_element: Option<String>,
    /// Guesses that the user should hear of.
    pub notes: Vec<String>,
    /// Columns that the job's table lacked might have changed how it was read.
    #[serde(skip)]
    pub leans_on_table: bool,
}

impl Description {
    /// Whether a file without rows says so on purpose, as a header of the `table` or an empty array
    /// does. White space, or a line such as `Internal Server Error`, is what a failed export
    /// leaves.
    pub fn has_structure(&self, table: &Schema, options: &ReadOptions) -> bool {
        let is_column = |name: &String| table.column(options.renamed(name)).is_some();
        match self.format {
            Some(Format::Csv | Format::Workbook) => {
                self.header == Some(true)
                    && (table.columns.is_empty() || self.names.iter().any(is_column))
            }
            format => format.is_some(),
        }
    }
}

/// The end of a chunk, from which another reader of the same file can go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The files of an archive that have been begun.
    entries: usize,
    /// The same for the sheets of a workbook.
    #[serde(default)]
    sheets: usize,
    /// The records so far, or a log's bytes, for formats that are read again up to them.
    records: u64,
    /// The place in the text, for CSV and JSON.
    text: Option<Mark>,
    /// The `place` and `found` of a [`JsonReader`].
    json: Option<(Place, bool)>,
    /// What a [`CsvReader`] has settled.
    #[serde(default)]
    quoting: Option<Quoting>,
}

/// The reader of the file, or of the current file of an archive.
enum Records {
    Empty,
    Csv(CsvReader),
    Json(JsonReader),
    Log(LogReader),
    Xml(Box<XmlReader>),
    Typed(TypedReader),
}

/// Cuts a file into [`Chunk`]s. This is the only part of reading that is sequential.
pub struct Reader {
    file: Arc<SourceFile>,
    input: Arc<dyn Input>,
    table: Arc<Schema>,
    description: Description,
    records: Records,
    archive: Option<Archive>,
    unchosen: archive::Unchosen,
    workbook: Option<Workbook>,
    /// The names of the member and the sheet that `records` is of.
    member: Option<String>,
    sheet: Option<String>,
    /// `file`, with what applies to those.
    current: Arc<SourceFile>,
    position: Position,
}

impl Reader {
    /// Detects whatever the options leave open, with the job's `table` as evidence. A reader that
    /// is to [`Self::resume`] needs the same one as the first had.
    pub fn open(
        file: Arc<SourceFile>,
        input: Arc<dyn Input>,
        table: Arc<Schema>,
    ) -> Result<Self, BadContent> {
        let name = file.name.clone();
        let stream = Box::new(Sequential::from(input.clone(), 0));
        let mut reader = Self {
            current: file.clone(),
            file,
            input,
            table,
            description: Description::default(),
            records: Records::Empty,
            archive: None,
            unchosen: archive::Unchosen::default(),
            workbook: None,
            member: None,
            sheet: None,
            position: Position::default(),
        };
        reader.records = reader.open_stream(stream, &name)?;
        Ok(reader)
    }

    /// What has been detected so far.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The next chunk, or `None` at the end.
    pub fn next_chunk(&mut self) -> Result<Option<Chunk>, BadContent> {
        loop {
            if let Some(content) = self.next_content().map_err(|fault| self.in_entry(fault))? {
                let (file, entry) = (self.current.clone(), self.entry());
                return Ok(Some(Chunk { file, entry, content, end: self.position }));
            }

            self.conclude();
            if !self.open_next_sheet()? && !self.open_next_member(0)? {
                return Ok(None);
            }
        }
    }

    /// Leaves out everything before `position`. Plain text is not read again; anything else is.
    pub fn resume(&mut self, position: &Position) -> Result<(), BadContent> {
        if position.entries > 0 {
            self.open_next_member(position.entries - 1)?;
        }
        while self.position.sheets < position.sheets && self.open_next_sheet()? {}

        let is_plain = self.description.compression.is_empty() && self.workbook.is_none();
        let plain = is_plain.then_some(&self.input);
        match (&mut self.records, position.text) {
            (Records::Csv(reader), Some(mark)) => {
                reader.text.skip_to(mark, plain)?;
                reader.quoting = position.quoting.unwrap_or(reader.quoting);
            }
            (Records::Json(reader), Some(mark)) => {
                reader.text.skip_to(mark, plain)?;
                (reader.place, reader.found) = position.json.unwrap_or((Place::Top, false));
            }
            _ => self.skip_records(position.records)?,
        }
        Ok(())
    }

    /// Reads on to the end of a chunk that had `records` before it.
    fn skip_records(&mut self, records: u64) -> Result<(), BadContent> {
        if let Records::Typed(reader) = &mut self.records {
            self.position.records = reader.skip(records)?;
        }
        while self.position.records < records && self.next_content()?.is_some() {}
        if self.position.records != records {
            return Err(BadContent::new(
                "it cannot be continued where it was left",
                "Try it again with `lakemark retry`",
            ));
        }
        Ok(())
    }

    /// The next chunk of `self.records`, past which it moves `self.position`.
    fn next_content(&mut self) -> Result<Option<Content>, BadContent> {
        match &mut self.records {
            Records::Empty => Ok(None),
            Records::Csv(reader) => {
                let Some(chunk) = reader.next_chunk()? else { return Ok(None) };
                self.position.text = Some(reader.text.mark());
                self.position.quoting = Some(reader.quoting);
                Ok(Some(Content::Csv(chunk)))
            }
            Records::Json(reader) => {
                let chunk = reader.next_chunk()?;
                self.position.text = Some(reader.text.mark());
                self.position.json = Some((reader.place, reader.found));
                Ok(chunk.map(Content::Documents))
            }
            Records::Log(reader) => {
                let Some(chunk) = reader.next_chunk()? else { return Ok(None) };
                self.position.records += chunk.piece.bytes.len() as u64;
                Ok(Some(Content::Log(chunk)))
            }
            Records::Xml(reader) => {
                let Some(chunk) = reader.next_chunk(&mut self.description)? else {
                    return Ok(None);
                };
                self.position.records = reader.rows;
                Ok(Some(Content::Documents(chunk)))
            }
            Records::Typed(reader) => {
                let Some(chunk) = reader.next_chunk()? else { return Ok(None) };
                self.position.records += chunk.rows();
                Ok(Some(Content::Typed(chunk)))
            }
        }
    }

    /// Describes what may be decided only near a file's end, such as its encoding.
    fn conclude(&mut self) {
        let mut records = mem::replace(&mut self.records, Records::Empty);
        let text = match &mut records {
            Records::Csv(reader) => {
                reader.conclude(&mut self.description);
                &reader.text
            }
            Records::Json(reader) => &reader.text,
            Records::Log(reader) => &reader.text,
            Records::Xml(reader) => reader.text(),
            _ => return,
        };
        if self.workbook.is_some() {
            (self.description.dialect, self.description.encoding) = (None, None);
            return;
        }
        self.description.encoding = Some(text.encoding().name());
        let is_guess = self.file.options.encoding.or(text.hint).is_none();
        // Thai passes for Shift_JIS, and Czech for Windows-1252. Only Unicode proves itself.
        if is_guess && ![UTF_8, UTF_16LE, UTF_16BE].contains(&text.encoding()) {
            self.description.notes.push(format!(
                "it was read as {}, which is a guess, as other encodings resemble that; set \
                 `encoding` to decide that yourself",
                text.encoding().name()
            ));
        }
    }

    /// The member of the archive and the sheet that are being read.
    fn entry(&self) -> Option<String> {
        let names: Vec<_> = self.member.iter().chain(&self.sheet).map(String::as_str).collect();
        (!names.is_empty()).then(|| names.join("/"))
    }

    fn in_entry(&self, fault: BadContent) -> BadContent {
        fault.within(self.entry().as_deref())
    }

    /// Has the chunks from now on read under `options`, and say which entry they are of.
    fn enter(&mut self, options: Arc<ReadOptions>) {
        let mut file = SourceFile { options, ..SourceFile::clone(&self.file) };
        file.supplied.extend(file.options.member_column.clone().map(|name| (name, self.entry())));
        self.current = Arc::new(file);
    }

    /// Opens the next member that the job wants, after passing over `skipped` of any kind.
    fn open_next_member(&mut self, skipped: usize) -> Result<bool, BadContent> {
        let Some(archive) = &mut self.archive else { return Ok(false) };
        let options = self.file.options.clone();
        let globs = archive::member_globs(&options, &self.file.name);
        let mut has_passed_any = false;
        let Member { name, content } = loop {
            let Some(member) = archive.next_member()? else {
                let is_none_read = self.member.is_none() && has_passed_any;
                self.archive = None;
                self.description.notes.extend(std::mem::take(&mut self.unchosen).note());
                return if is_none_read { Err(none_included()) } else { Ok(false) };
            };
            self.position = Position { entries: self.position.entries + 1, ..Position::default() };
            let matches = |glob: &Glob| glob.matches(&member.name);
            if self.position.entries > skipped && !options.exclude.iter().any(matches) {
                if globs.is_empty() {
                    self.unchosen.see(&options, &member.name);
                }
                if globs.is_empty() || globs.iter().copied().any(matches) {
                    break member;
                }
                has_passed_any = true;
            }
        };

        self.description.compression.retain(|layer| layer.is_archive());
        (self.member, self.sheet, self.workbook) = (Some(name.clone()), None, None);
        self.enter(options);
        self.records = content
            .and_then(|stream| self.open_stream(stream, &name))
            .map_err(|fault| self.in_entry(fault))?;
        Ok(true)
    }

    fn open_next_sheet(&mut self) -> Result<bool, BadContent> {
        let Some(workbook) = &mut self.workbook else { return Ok(false) };
        let member = self.member.as_deref();
        let Some((name, csv)) = workbook.next_sheet().map_err(|fault| fault.within(member))? else {
            return Ok(false);
        };
        let Position { entries, sheets, .. } = self.position;
        self.position = Position { entries, sheets: sheets + 1, ..Position::default() };
        self.sheet = Some(name.clone());
        let options = Arc::new(Workbook::csv_options(&self.file.options));
        self.enter(options.clone());
        self.records = self.open_text(csv, &[], &name, &options).map_err(|it| self.in_entry(it))?;

        if let Some(workbook) = &mut self.workbook {
            let note = workbook.leave_the_rest(&name, &self.description.names);
            self.description.notes.extend(note.map_err(|it| it.within(self.member.as_deref()))?);
        }
        Ok(true)
    }

    /// Takes off each layer of compression, and opens what is inside.
    fn open_stream(&mut self, stream: Stream, name: &str) -> Result<Records, BadContent> {
        let (head, stream) = peek(stream, TAR_HEADER_BYTES)?;
        if let Some(compression) = Compression::detect(&head, name) {
            return self.open_compressed(compression, stream, &head, name);
        }
        let head = &head[..head.len().min(MAGIC_BYTES)];
        if let Some(kind) = Kind::of_head(head) {
            return self.open_workbook(kind, self.whole(stream)?, &[]);
        }

        // Hive writes no more than its signature for an ORC file without rows.
        if head == b"ORC" && format_extension(name) != "csv" {
            return Ok(Records::Empty);
        }

        let options = self.file.options.clone();
        // AWS delivers some of its logs as Parquet too.
        match options.format.filter(|format| *format != Format::Log).or_else(|| typed::detect(head))
        {
            Some(Format::Workbook) if !head.is_empty() => Err(BadContent::new(
                "it is no workbook, as `format` says",
                "Leave it out with `exclude`, or take `format` out to have each file's detected",
            )),
            Some(format) if format.is_typed() && !head.is_empty() => {
                self.open_typed(format, stream)
            }
            _ => self.open_text(stream, head, name, &options),
        }
    }

    /// [`Self::next_chunk`] opens its sheets in turn.
    fn open_workbook(
        &mut self,
        kind: Kind,
        input: Arc<dyn Input>,
        parts: &[zip::Entry],
    ) -> Result<Records, BadContent> {
        self.workbook = Some(Workbook::open(kind, input, parts, &self.file.options)?);
        Ok(Records::Empty)
    }

    /// An archive is only begun here; [`Self::next_chunk`] opens its members in turn.
    fn open_compressed(
        &mut self,
        compression: Compression,
        stream: Stream,
        head: &[u8],
        name: &str,
    ) -> Result<Records, BadContent> {
        let too_packed = || {
            BadContent::new(
                "it is packed too many times over",
                "Unpack it, and upload what it holds",
            )
        };
        let has_room = self.description.compression.len() < limits::LAYERS;
        let archive = match compression {
            Compression::Zip => {
                // `whole` must see only the layers around the archive.
                let input = self.whole(stream)?;
                let entries = zip::entries(&input)?;
                if let Some(kind) = Kind::of_parts(&entries)? {
                    return self.open_workbook(kind, input, &entries);
                }
                Archive::Zip(entries.into_iter())
            }
            Compression::Tar => Archive::Tar(Tar::new(stream)),
            _ if !has_room => return Err(too_packed()),
            _ => {
                self.description.compression.push(compression);
                // Raw Snappy is known by its name alone, which must not mark the content too.
                let inner_name = match name.rsplit_once('.') {
                    Some((stem, extension)) if extension.eq_ignore_ascii_case("snappy") => stem,
                    _ => name,
                };
                return self.open_stream(compression.undo(stream, head, name)?, inner_name);
            }
        };
        if self.member.is_some() || !has_room {
            return Err(too_packed());
        }
        self.archive = Some(archive);
        self.description.compression.push(compression);
        Ok(Records::Empty)
    }

    fn open_typed(&mut self, format: Format, stream: Stream) -> Result<Records, BadContent> {
        self.description.format = Some(format);
        let mut notes = Vec::new();
        let target =
            &mut Target { table: &self.table, options: &self.file.options, notes: &mut notes };
        let reader = match format {
            Format::Avro => TypedReader::avro(stream, self.input.size(), target)?,
            Format::Orc => TypedReader::orc(self.whole(stream)?, target)?,
            _ => TypedReader::parquet(self.whole(stream)?, &self.file.overlay, target)?,
        };
        self.description.notes.extend(notes);
        Ok(Records::Typed(reader))
    }

    fn open_text(
        &mut self,
        stream: Stream,
        head: &[u8],
        name: &str,
        options: &Arc<ReadOptions>,
    ) -> Result<Records, BadContent> {
        let mut text = Text::new(stream, options.encoding)?;
        text.hint = xml::declared_encoding(head);
        text.fill(SNIFF_BYTES)?;
        if text.ended() && text.window().trim_ascii().is_empty() {
            return Ok(Records::Empty);
        }

        let format = match options.format {
            Some(format) => format,
            None => text_format(text.window(), name)?,
        };
        self.description.format = Some(format);
        self.description.encoding = Some(text.encoding().name());
        Ok(match format {
            Format::Json => Records::Json(JsonReader::new(text, options)),
            Format::Log => Records::Log(LogReader::new(text, options)),
            Format::Xml => {
                Records::Xml(Box::new(XmlReader::open(text, options, &mut self.description)?))
            }
            _ => CsvReader::open(text, name, &self.table, options, &mut self.description)?
                .map_or(Records::Empty, Records::Csv),
        })
    }

    /// What `stream` holds, for a format that keeps its index at its end.
    fn whole(&self, stream: Stream) -> Result<Arc<dyn Input>, BadContent> {
        if self.description.compression.is_empty() {
            return Ok(self.input.clone());
        }
        let mut bytes = Vec::new();
        stream.take(limits::UNSTREAMED_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > limits::UNSTREAMED_BYTES {
            return Err(limits::cannot_stream(
                "a Parquet, ORC, workbook or zip file inside a compressed one",
            ));
        }
        Ok(Arc::new(Bytes::from(bytes)))
    }
}

fn none_included() -> BadContent {
    BadContent::new(
        "none of its members matches `include`",
        "Add a glob for those to load, or leave the archive out with `exclude`",
    )
}
