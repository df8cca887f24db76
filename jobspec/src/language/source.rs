//! A file's text, and the line and column of each of its bytes.

use std::sync::Arc;

use super::limits;
use crate::{Place, Remark};

/// Characters are counted ahead in runs of this many bytes, because JSON may have a whole job on one line.
const RUN: usize = 128;

pub struct Source<'a> {
    pub text: &'a str,
    file: Option<Arc<str>>,
    line_starts: Vec<usize>,
    characters_before_run: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(file: Option<&str>, text: &'a str) -> Result<Self, Vec<Remark>> {
        let file = file.map(Arc::from);
        if text.len() > limits::FILE_BYTES {
            let message = format!("the file is larger than {} MiB", limits::FILE_BYTES >> 20);
            return Err(vec![Place { file, line: 1, column: 1 }.error(message)]);
        }
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        let totals = text.as_bytes().chunks(RUN).scan(0, |total, run| {
            *total += characters(run);
            Some(*total)
        });
        Ok(Self { text, file, line_starts, characters_before_run: [0].into_iter().chain(totals).collect() })
    }

    /// No file in HCL's own syntax starts with a brace.
    pub fn is_json(&self) -> bool {
        self.text.trim_start().starts_with('{')
    }

    pub fn place(&self, offset: usize) -> Place {
        let offset = offset.min(self.text.len());
        let line = self.line_starts.partition_point(|start| *start <= offset);
        let column = self.characters_before(offset) - self.characters_before(self.line_start(line)) + 1;
        Place { file: self.file.clone(), line, column }
    }

    pub fn line_start(&self, line: usize) -> usize {
        self.line_starts.get(line.saturating_sub(1)).copied().unwrap_or(self.text.len())
    }

    fn characters_before(&self, offset: usize) -> usize {
        let whole_runs = self.characters_before_run.get(offset / RUN).copied().unwrap_or_default();
        whole_runs + self.text.as_bytes().get(offset - offset % RUN..offset).map_or(0, characters)
    }
}

fn characters(utf8: &[u8]) -> usize {
    utf8.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count()
}
