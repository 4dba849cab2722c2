//! Recognising and undoing compression.

mod snappy;
mod zlib;

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use serde::Serialize;

use crate::{BadContent, input::Stream, limits};

pub(crate) const BUFFER_BYTES: usize = 128 << 10;
/// An xz header asks for its own dictionary, of up to 4 GiB. The highest preset takes 65 MiB.
pub(crate) const XZ_MEMORY_KIB: u32 = 80 << 10;
/// Where a tar header has its signature.
const TAR_MAGIC_AT: usize = 257;

/// A compression that wraps a whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    /// With any number of members.
    Gzip,
    Zstd,
    Bzip2,
    /// Framed, in Hadoop's or Java's blocks, or raw.
    Snappy,
    /// Hadoop's default, in files named `.deflate`.
    Zlib,
    Xz,
    /// An archive, each of whose files is read.
    Zip,
    /// Another.
    Tar,
}

impl Compression {
    /// The compression of a stream that starts with `head`.
    pub(crate) fn detect(head: &[u8], name: &str) -> Option<Self> {
        let has_magic =
            |magic: &[u8]| head.get(TAR_MAGIC_AT..).is_some_and(|it| it.starts_with(magic));
        match head {
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, 0x26, ..]
            | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, ..] => Some(Self::Bzip2),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Self::Zip),
            _ if has_magic(b"ustar\x0000") || has_magic(b"ustar  \0") => Some(Self::Tar),
            _ if zlib::detect(head, name) => Some(Self::Zlib),
            _ => snappy::Framing::detect(head, name).map(|_| Self::Snappy),
        }
    }

    pub(crate) fn is_archive(self) -> bool {
        matches!(self, Self::Zip | Self::Tar)
    }

    /// What Lakemark has itself compressed with zstd, however far it expands.
    pub(crate) fn unpack_own(packed: Vec<u8>) -> io::Result<Stream> {
        let decoder = zstd::Decoder::with_buffer(io::Cursor::new(packed))?;
        Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, decoder)))
    }

    /// `head` and `name` are those that it was detected by. A zip file's entries are plain deflate.
    pub(crate) fn undo(self, stream: Stream, head: &[u8], name: &str) -> io::Result<Stream> {
        let read = Arc::new(AtomicU64::new(0));
        let stream = Counted { stream, read: read.clone() };
        let (decoder, label): (Box<dyn Read + Send>, _) = match self {
            Self::Gzip => (Box::new(flate2::bufread::MultiGzDecoder::new(stream)), "gzip data"),
            Self::Zstd => (Box::new(zstd::Decoder::with_buffer(stream)?), "zstd data"),
            Self::Bzip2 => (Box::new(bzip2::bufread::MultiBzDecoder::new(stream)), "bzip2 data"),
            Self::Snappy => (snappy::decoder(Box::new(stream), head, name), "snappy data"),
            Self::Zlib => (Box::new(zlib::Streams::new(stream)), "zlib data"),
            Self::Xz => (
                Box::new(lzma_rust2::XzReader::new_mem_limit(stream, true, XZ_MEMORY_KIB)),
                "xz data",
            ),
            Self::Tar => (Box::new(stream), "tar archive"),
            Self::Zip => (Box::new(flate2::bufread::DeflateDecoder::new(stream)), "zip archive"),
        };
        Ok(Box::new(BufReader::with_capacity(
            BUFFER_BYTES,
            Expanding { decoder, label, read, written: 0 },
        )))
    }
}

/// Counts the bytes that a decoder takes in, for [`Expanding`] to compare with what comes out.
struct Counted {
    stream: Stream,
    read: Arc<AtomicU64>,
}

impl BufRead for Counted {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.stream.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.read.fetch_add(amount as u64, Ordering::Relaxed);
        self.stream.consume(amount);
    }
}

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

/// Bounds the expansion, and says which layer broke where a decoder would say only "unexpected end
/// of file".
struct Expanding {
    decoder: Box<dyn Read + Send>,
    label: &'static str,
    read: Arc<AtomicU64>,
    written: u64,
}

impl Read for Expanding {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let blame = |error: io::Error| {
            error.downcast().unwrap_or_else(|cause| BadContent::corrupt(self.label, cause))
        };
        let count = self.decoder.read(out).map_err(blame)?;
        self.written += count as u64;
        limits::check_expansion(self.read.load(Ordering::Relaxed), self.written)?;
        Ok(count)
    }
}

/// `bytes`, unpacked if they are gzip.
pub fn without_gzip(bytes: Bytes) -> io::Result<Bytes> {
    if Compression::detect(&bytes, "") != Some(Compression::Gzip) {
        return Ok(bytes);
    }
    let mut plain = Vec::new();
    flate2::read::MultiGzDecoder::new(&*bytes).read_to_end(&mut plain)?;
    Ok(plain.into())
}
