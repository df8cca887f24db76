//! Quoted text and heredocs, with their `${...}` and `%{...}`.
//!
//! A template is first cut into pieces, none longer than a line. `~` then trims the one piece beside it, and only after
//! that does `<<-` look for the lines' starts. Nomad's results depend on this order.

use super::{Parsed, Parser};
use crate::Place;
use crate::language::syntax::{Expression, Form, Loop, Part};

enum Piece {
    Text(String),
    Interpolation(Expression),
    If(Expression),
    For(Loop),
    /// `else`, `endif` or `endfor`.
    Close(&'static str, Place),
}

#[derive(Clone, Copy, PartialEq)]
enum Ending<'a> {
    Quote,
    Marker(&'a str),
    EndOfText,
}

impl Parser<'_> {
    /// Reads on from after the opening quote.
    pub(super) fn quoted_template(&mut self) -> Parsed<Form> {
        assemble(self.pieces(Ending::Quote, self.at.saturating_sub(1))?)
    }

    pub(super) fn bare_template(&mut self) -> Parsed<Form> {
        assemble(self.pieces(Ending::EndOfText, 0)?)
    }

    pub(super) fn heredoc(&mut self) -> Parsed<Form> {
        let start = self.at;
        self.take("<<");
        let is_indented = self.take("-");
        let marker = self.name("a word that will end the heredoc, as in `<<EOT`")?;
        if !self.take("\n") && !self.take("\r\n") {
            return Err(self.expected("the end of the line after the heredoc's word"));
        }
        let content = self.at;
        let mut pieces = self.pieces(Ending::Marker(&marker), start).inspect_err(|_| {
            // The rest of the heredoc must not be taken for attributes.
            self.at = content;
            while !self.rest().is_empty() && self.line().trim() != &*marker {
                self.next_line();
            }
        })?;
        if is_indented {
            unindent(&mut pieces);
        }
        assemble(pieces)
    }

    fn pieces(&mut self, ending: Ending, start: usize) -> Parsed<Vec<Piece>> {
        let (mut pieces, mut trims_next, mut starts_line) = (Vec::new(), false, true);
        let outer_depth = self.depth;
        while !self.ends(ending, starts_line, start)? {
            if self.rest().starts_with("${") || self.rest().starts_with("%{") {
                let piece = self.sequence(pieces.last_mut(), &mut trims_next)?;
                match piece {
                    Piece::If(_) | Piece::For(_) => self.descend()?,
                    Piece::Close("endif" | "endfor", _) => self.depth = outer_depth.max(self.depth.saturating_sub(1)),
                    _ => {}
                }
                pieces.push(piece);
                starts_line = false;
            } else {
                let text = self.text_piece(ending == Ending::Quote)?;
                starts_line = text.ends_with('\n');
                pieces.push(Piece::Text(if std::mem::take(&mut trims_next) { text.trim_start().into() } else { text }));
            }
        }
        Ok(pieces)
    }

    fn ends(&mut self, ending: Ending, starts_line: bool, start: usize) -> Parsed<bool> {
        let unclosed = match ending {
            Ending::Quote if self.rest().is_empty() || self.rest().starts_with('\n') => {
                "this text is not closed with `\"` on its line; for several lines use `\\n` or a heredoc".into()
            }
            Ending::Quote => return Ok(self.take("\"")),
            Ending::Marker(marker) if self.rest().is_empty() => {
                format!("no line with only `{marker}` ends this heredoc")
            }
            Ending::Marker(marker) => {
                let ends = starts_line && self.line().trim() == marker;
                self.at += if ends { self.line().len() } else { 0 };
                return Ok(ends);
            }
            Ending::EndOfText => return Ok(self.rest().is_empty()),
        };
        Err((self.locate)(start).error(unclosed))
    }

    fn text_piece(&mut self, is_quoted: bool) -> Parsed<String> {
        let mut text = String::new();
        while let Some(next) = self.rest().chars().next() {
            match self.rest().as_bytes() {
                [b'$' | b'%', b'{', ..] => break,
                [b'"' | b'\n', ..] if is_quoted => break,
                [b'\\', ..] if is_quoted => text.push(self.escape()?),
                [b'$', b'$', b'{', ..] | [b'%', b'%', b'{', ..] => {
                    text.extend([next, '{']);
                    self.at += 3;
                }
                _ => {
                    text.push(next);
                    self.at += next.len_utf8();
                    if next == '\n' {
                        break;
                    }
                }
            }
        }
        Ok(text)
    }

    fn escape(&mut self) -> Parsed<char> {
        for (written, meant) in [("\\n", '\n'), ("\\r", '\r'), ("\\t", '\t'), ("\\\"", '"'), ("\\\\", '\\')] {
            if self.take(written) {
                return Ok(meant);
            }
        }
        let length = match self.rest().as_bytes() {
            [_, b'u', ..] => 6,
            [_, b'U', ..] => 10,
            _ => {
                return Err(self.place().error("HCL has no such escape; write `\\\\` for a backslash, `$${` for `${`"));
            }
        };
        let digits = self.rest().get(2..length).filter(|digits| !digits.starts_with('+'));
        let meant = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok()).and_then(char::from_u32);
        let meant = meant.ok_or_else(|| self.place().error("expected a character's code, as in `\\u00e9`"))?;
        self.at += length;
        Ok(meant)
    }

    /// Reads one `${...}` or `%{...}`.
    fn sequence(&mut self, previous: Option<&mut Piece>, trims_next: &mut bool) -> Parsed<Piece> {
        let place = self.place();
        let is_directive = self.rest().starts_with('%');
        self.at += 2;
        if let (true, Some(Piece::Text(text))) = (self.take("~"), previous) {
            text.truncate(text.trim_end().len());
        }
        self.across_lines(|parser| {
            let piece =
                if is_directive { parser.directive(place)? } else { Piece::Interpolation(parser.expression()?) };
            *trims_next = parser.accept("~}");
            if *trims_next || parser.accept("}") {
                return Ok(piece);
            }
            let mut error = parser.expected("`}`");
            if !is_directive {
                error.message.push_str("; write `$${` for a `${` that is meant for a shell or a template");
            }
            Err(error)
        })
    }

    fn directive(&mut self, place: Place) -> Parsed<Piece> {
        if self.accept_word("if") {
            return self.expression().map(Piece::If);
        }
        if self.accept_word("for") {
            return self.loop_header().map(Piece::For);
        }
        match ["else", "endif", "endfor"].into_iter().find(|word| self.accept_word(word)) {
            Some(word) => Ok(Piece::Close(word, place)),
            None => Err(place.error("`%{` begins an `if` or a `for`; write `%%{` for the characters themselves")),
        }
    }
}

/// Takes from each line as much space as the least indented has. Blank lines neither count nor change.
fn unindent(pieces: &mut [Piece]) {
    let (mut lines, mut starts_line) = (Vec::new(), true);
    for piece in pieces {
        match piece {
            Piece::Text(text) => {
                let ends_line = text.ends_with('\n');
                if starts_line && !(ends_line && text.trim().is_empty()) {
                    lines.push(text);
                }
                starts_line = ends_line;
            }
            _ if starts_line => return,
            _ => {}
        }
    }
    let least = lines.iter().map(|line| line.chars().take_while(|it| it.is_whitespace()).count()).min();
    for line in lines {
        *line = line.chars().skip(least.unwrap_or_default()).collect();
    }
}

fn assemble(pieces: Vec<Piece>) -> Parsed<Form> {
    let parts = match parts(&mut pieces.into_iter())? {
        (parts, None) => parts,
        (_, Some((word, place))) => return Err(place.error(format!("nothing is open for this `{word}` to close"))),
    };
    Ok(match parts.as_slice() {
        [] => Form::Literal("".into()),
        [Part::Text(text)] => Form::Literal(text.as_str().into()),
        _ => Form::Template(parts),
    })
}

type Closing = Option<(&'static str, Place)>;

/// The parts up to the next `else`, `endif` or `endfor` that is not their own.
fn parts(pieces: &mut std::vec::IntoIter<Piece>) -> Parsed<(Vec<Part>, Closing)> {
    let mut found = Vec::new();
    while let Some(piece) = pieces.next() {
        match piece {
            Piece::Text(more) => match found.last_mut() {
                Some(Part::Text(text)) => text.push_str(&more),
                _ => found.push(Part::Text(more)),
            },
            Piece::Interpolation(expression) => found.push(Part::Interpolation(expression)),
            Piece::If(condition) => {
                let (then, closing) = parts(pieces)?;
                let (otherwise, closing) = match closing {
                    Some(("else", _)) => parts(pieces)?,
                    closing => (Vec::new(), closing),
                };
                closed_by("endif", closing, &condition.place)?;
                found.push(Part::If(condition, then, otherwise));
            }
            Piece::For(over) => {
                let (body, closing) = parts(pieces)?;
                closed_by("endfor", closing, &over.collection.place)?;
                found.push(Part::For(over, body));
            }
            Piece::Close(word, place) => return Ok((found, Some((word, place)))),
        }
    }
    Ok((found, None))
}

fn closed_by(wanted: &str, closing: Closing, opened: &Place) -> Parsed<()> {
    match closing {
        Some((word, _)) if word == wanted => Ok(()),
        Some((word, place)) => Err(place.error(format!("expected `{wanted}`, found `{word}`"))),
        None => Err(opened.error(format!("this is not closed with `%{{ {wanted} }}`"))),
    }
}
