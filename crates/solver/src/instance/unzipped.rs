//! A gzipped file, read as long as it expands no more than a real problem does.

use std::io::{self, BufRead, Read, Take};

use flate2::bufread::MultiGzDecoder;

/// The contest's files expand up to 70 times, and gzip's most is 1,030.
const MOST_RATIO: u64 = 400;
const FREE_BYTES: u64 = 64 << 20;

pub struct Unzipped<R> {
    /// The limit that is left counts what has been read.
    decoder: MultiGzDecoder<Take<R>>,
    given_bytes: u64,
}

impl<R: BufRead> Unzipped<R> {
    pub fn new(source: R) -> Self {
        Self { decoder: MultiGzDecoder::new(source.take(u64::MAX)), given_bytes: 0 }
    }
}

impl<R: BufRead> Read for Unzipped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.decoder.read(buffer)?;
        self.given_bytes += length as u64;
        if self.given_bytes > FREE_BYTES + MOST_RATIO * (u64::MAX - self.decoder.get_ref().limit()) {
            let cause = format!("the file expands more than {MOST_RATIO} times: if that is right, unzip it first");
            return Err(io::Error::other(cause));
        }
        Ok(length)
    }
}
