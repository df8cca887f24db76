//! Reads as much of a POSIX shell's language, and of bash's, as it takes to tell how each value in a script is quoted.

use std::collections::BTreeMap;

use super::invocation::Invocation;

const DEEPEST: usize = 32;
/// A command can follow each of these.
const KEYWORDS: [&str; 9] = ["if", "then", "elif", "else", "while", "until", "do", "{", "!"];
const COMPARISONS: [&str; 6] = ["-eq", "-ne", "-lt", "-le", "-gt", "-ge"];
/// Stands in a word for what only the shell can know.
const UNKNOWN: Token = Token::Char('_');

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token {
    Char(char),
    Value(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quoting {
    None,
    Single,
    DollarSingle,
    Double,
    HereDocument,
    /// A here-document in which nothing is expanded.
    Verbatim,
    /// In bash, text that is evaluated as a number can run commands, however it is quoted.
    Arithmetic,
    /// Part of a variable's name.
    Name,
    Comment,
}

/// The place of one value.
pub(super) struct Slot {
    pub quoting: Quoting,
    pub follows_backslash: bool,
    /// Its place in the script of a shell that this one starts, or of `eval` or `trap`.
    pub inner: Option<Box<Slot>>,
}

impl Slot {
    /// Whether not even every harmless value may stand here.
    pub fn needs_check(&self) -> bool {
        matches!(self.quoting, Quoting::Arithmetic | Quoting::Name)
            || self.inner.as_deref().is_some_and(Self::needs_check)
    }
}

/// Both are by the position of the token.
#[derive(Default)]
pub(super) struct Scan {
    pub slots: BTreeMap<usize, Slot>,
    /// They turn a verbatim here-document into one with the same text that can name a variable.
    pub edits: BTreeMap<usize, &'static str>,
}

/// A word without its quotes. Each token has its position in the script.
type Word = Vec<(usize, Token)>;

struct HereDocument {
    delimiter: Word,
    /// Where the delimiter is spelled, with its quotes.
    span: std::ops::Range<usize>,
    strips_tabs: bool,
    is_script: bool,
}

struct Lexer<'a> {
    tokens: &'a [Token],
    at: usize,
    depth: usize,
    may_edit: bool,
    scan: Scan,
}

/// `None` if it nests too deeply.
pub(super) fn scan(tokens: &[Token]) -> Option<Scan> {
    let mut lexer = Lexer { tokens, at: 0, depth: 0, may_edit: true, scan: Scan::default() };
    lexer.commands(None).map(|()| lexer.scan)
}

fn text(word: &Word) -> String {
    word.iter().map(|(_, token)| if let Token::Char(char) = token { *char } else { '\0' }).collect()
}

impl Lexer<'_> {
    fn next(&mut self) -> Option<(usize, Token)> {
        let token = *self.tokens.get(self.at)?;
        self.at += 1;
        Some((self.at - 1, token))
    }

    fn char_at(&self, ahead: usize) -> Option<char> {
        if let Token::Char(char) = self.tokens.get(self.at + ahead)? { Some(*char) } else { None }
    }

    fn eat(&mut self, expected: &str) -> bool {
        let is_next = expected.chars().enumerate().all(|(ahead, char)| self.char_at(ahead) == Some(char));
        self.at += if is_next { expected.len() } else { 0 };
        is_next
    }

    fn skip_blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
    }

    fn within(&mut self, read: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.depth += 1;
        (self.depth <= DEEPEST).then(|| read(self))??;
        self.depth -= 1;
        Some(())
    }

    /// Adds a token to a word, and notes its place if it is a value.
    fn keep(&mut self, (at, token): (usize, Token), quoting: Quoting, word: &mut Word) {
        if let Token::Value(_) = token {
            self.scan.slots.insert(at, Slot { quoting, follows_backslash: false, inner: None });
        }
        word.push((at, token));
    }

    /// After a backslash. Within quotes it stays, unless a special character follows.
    fn escaped(&mut self, quoting: Quoting, word: &mut Word) {
        let Some((at, token)) = self.next().filter(|(_, token)| *token != Token::Char('\n')) else { return };
        let is_special = match token {
            Token::Char('"') => quoting != Quoting::HereDocument,
            Token::Char('\'') => quoting == Quoting::DollarSingle,
            other => matches!(other, Token::Char('$' | '`' | '\\')),
        };
        if quoting != Quoting::None && !is_special {
            word.push((at - 1, Token::Char('\\')));
        }
        self.keep((at, token), quoting, word);
        self.scan.slots.entry(at).and_modify(|slot| slot.follows_backslash = true);
    }

    /// Reads commands up to and including `closer`.
    fn commands(&mut self, closer: Option<char>) -> Option<()> {
        let (mut words, mut documents, mut finished) = (Vec::<Word>::new(), Vec::<HereDocument>::new(), 0);
        // The patterns of a `case` end with parentheses that close nothing.
        let (mut parentheses, mut cases) = (0usize, 0usize);
        loop {
            self.skip_blanks();
            if self.eat("((") {
                self.arithmetic(['(', ')'], 2)?;
            } else if self.eat("<<<") {
                self.skip_blanks();
                self.word(closer)?;
            } else if self.eat("<<") {
                let strips_tabs = self.eat("-");
                self.skip_blanks();
                let (start, delimiter) = (self.at, self.word(closer)?);
                documents.push(HereDocument { delimiter, span: start..self.at, strips_tabs, is_script: false });
            } else if ["<&", ">&", ">>", ">|", "<", ">"].into_iter().any(|operator| self.eat(operator)) {
                self.skip_blanks();
                self.word(closer)?;
            } else if self.eat("#") {
                while self.char_at(0).is_none_or(|char| char != '\n' && (char != '`' || closer != Some('`'))) {
                    let Some(token) = self.next() else { break };
                    self.keep(token, Quoting::Comment, &mut Word::new());
                }
            } else if self.at < self.tokens.len() && !self.is_at_end_of_word(closer) {
                let word = self.word(closer)?;
                let spelled = text(&word);
                let is_descriptor =
                    matches!(self.char_at(0), Some('<' | '>')) && spelled.chars().all(|char| char.is_ascii_digit());
                match &*spelled {
                    "case" if words.is_empty() => cases += 1,
                    "esac" if words.is_empty() => cases = cases.saturating_sub(1),
                    _ => {}
                }
                if !(is_descriptor || (words.is_empty() && KEYWORDS.contains(&&*spelled))) {
                    words.push(word);
                }
            } else {
                let reads_input = self.command(&std::mem::take(&mut words))?;
                documents[finished..].iter_mut().for_each(|document| document.is_script = reads_input);
                match self.next().map(|(_, token)| token) {
                    None | Some(Token::Char('`')) => return Some(()),
                    Some(Token::Char('(')) => parentheses += 1,
                    Some(Token::Char(')')) if parentheses > 0 => parentheses -= 1,
                    Some(Token::Char(')')) if cases == 0 && closer == Some(')') => return Some(()),
                    Some(Token::Char('\n')) => documents.drain(..).try_for_each(|it| self.here_document(&it))?,
                    Some(_) => {}
                }
                finished = documents.len();
            }
        }
    }

    fn is_at_end_of_word(&self, closer: Option<char>) -> bool {
        self.char_at(0).is_some_and(|char| " \t\n;&|()<>".contains(char) || Some(char) == closer)
    }

    /// Looks for the words that are read a second time. Returns whether the command runs its input as a script.
    fn command(&mut self, words: &[Word]) -> Option<bool> {
        let (texts, mut invocation) = (Vec::from_iter(words.iter().map(text)), Invocation::default());
        let (program, is_test) = (texts.first().map_or("", |it| it), texts.iter().any(|it| it == "[[" || it == "]]"));
        for (index, word) in words.iter().enumerate() {
            let mut neighbours = texts[index.saturating_sub(1)..].iter().take(3);
            let is_script = invocation.read(&texts[index], false).is_some();
            if program == "let" || (is_test && neighbours.any(|it| COMPARISONS.contains(&&**it))) {
                for (at, _) in word {
                    self.scan.slots.entry(*at).and_modify(|slot| slot.quoting = Quoting::Arithmetic);
                }
            } else if is_script || program == "eval" || (program == "trap" && index == 1) {
                self.inner_script(word)?;
            }
        }
        Some(invocation.reads_input())
    }

    fn inner_script(&mut self, word: &Word) -> Option<()> {
        let tokens = Vec::from_iter(word.iter().map(|(_, token)| *token));
        if tokens.iter().any(|token| matches!(token, Token::Value(_))) {
            let mut inner = Lexer { tokens: &tokens, at: 0, depth: self.depth, may_edit: false, scan: Scan::default() };
            inner.within(|lexer| lexer.commands(None))?;
            for (at, slot) in inner.scan.slots {
                self.scan.slots.entry(word[at].0).and_modify(|outer| outer.inner = Some(slot.into()));
            }
        }
        Some(())
    }

    fn word(&mut self, closer: Option<char>) -> Option<Word> {
        let mut word = Word::new();
        while !self.is_at_end_of_word(closer)
            && let Some(token) = self.next()
        {
            self.unit(token, Quoting::None, &mut word)?;
        }
        Some(word)
    }

    /// Reads whatever begins with `token`: a character, a quoted part or an expansion.
    fn unit(&mut self, (at, token): (usize, Token), quoting: Quoting, word: &mut Word) -> Option<()> {
        let is_bare = quoting == Quoting::None;
        match token {
            Token::Char('\\') => self.escaped(quoting, word),
            Token::Char('\'') if is_bare => self.single_quoted(Quoting::Single, word),
            Token::Char('$') if is_bare && self.eat("'") => self.single_quoted(Quoting::DollarSingle, word),
            Token::Char('"') if is_bare => self.double_quoted(word)?,
            Token::Char('`') => {
                word.push((at, UNKNOWN));
                self.within(|lexer| lexer.commands(Some('`')))?;
            }
            Token::Char('$') if matches!(self.char_at(0), Some('(' | '[' | '{' | '$')) => {
                word.push((at, UNKNOWN));
                self.within(|lexer| lexer.expansion(quoting))?;
            }
            _ => self.keep((at, token), quoting, word),
        }
        Some(())
    }

    fn single_quoted(&mut self, quoting: Quoting, word: &mut Word) {
        while let Some(token) = self.next().filter(|(_, token)| *token != Token::Char('\'')) {
            match token {
                (_, Token::Char('\\')) if quoting == Quoting::DollarSingle => self.escaped(quoting, word),
                _ => self.keep(token, quoting, word),
            }
        }
    }

    fn double_quoted(&mut self, word: &mut Word) -> Option<()> {
        while let Some(token) = self.next().filter(|(_, token)| *token != Token::Char('"')) {
            self.unit(token, Quoting::Double, word)?;
        }
        Some(())
    }

    /// After a dollar sign.
    fn expansion(&mut self, outer: Quoting) -> Option<()> {
        match self.next().map(|(_, token)| token) {
            Some(Token::Char('(')) if self.eat("(") => self.arithmetic(['(', ')'], 2),
            Some(Token::Char('(')) => self.commands(Some(')')),
            Some(Token::Char('[')) => self.arithmetic(['[', ']'], 1),
            Some(Token::Char('{')) => self.parameter(outer),
            _ => Some(()),
        }
    }

    fn arithmetic(&mut self, [opener, closer]: [char; 2], mut open: usize) -> Option<()> {
        while open > 0
            && let Some(token) = self.next()
        {
            open = open + usize::from(token.1 == Token::Char(opener)) - usize::from(token.1 == Token::Char(closer));
            self.unit(token, Quoting::Arithmetic, &mut Word::new())?;
        }
        Some(())
    }

    /// After `${`. Quotes begin afresh within it, but single ones only outside double ones.
    fn parameter(&mut self, outer: Quoting) -> Option<()> {
        let (ignored, _has_prefix) = (&mut Word::new(), self.eat("#") || self.eat("!"));
        while self.char_at(0).is_none_or(|char| char.is_ascii_alphanumeric() || "_@*".contains(char)) {
            let Some(token) = self.next() else { break };
            self.keep(token, Quoting::Name, ignored);
        }
        if self.eat("[") {
            self.arithmetic(['[', ']'], 1)?;
        }
        let is_substring = self.char_at(0) == Some(':') && !matches!(self.char_at(1), Some('-' | '=' | '?' | '+'));
        let quoting = if is_substring || outer == Quoting::Arithmetic { Quoting::Arithmetic } else { Quoting::None };
        while let Some(token) = self.next().filter(|(_, token)| *token != Token::Char('}')) {
            if token.1 != Token::Char('\'') || outer == Quoting::None {
                self.unit(token, quoting, ignored)?;
            }
        }
        Some(())
    }

    fn here_document(&mut self, document: &HereDocument) -> Option<()> {
        let (all, start, delimiter) = (self.tokens, self.at, text(&document.delimiter));
        let (mut end, mut after) = (start, all.len());
        for line in all[start..].split(|token| *token == Token::Char('\n')) {
            let tabs = line.iter().take_while(|token| document.strips_tabs && **token == Token::Char('\t')).count();
            if line[tabs..].iter().copied().eq(delimiter.chars().map(Token::Char)) {
                after = all.len().min(end + line.len() + 1);
                break;
            }
            end = all.len().min(end + line.len() + 1);
        }
        let quotes = document.span.clone().filter(|at| matches!(all[*at], Token::Char('\'' | '"' | '\\')));
        let (quotes, mut body) = (Vec::from_iter(quotes), Word::new());
        let is_converted = self.may_edit
            && !quotes.is_empty()
            && all[start..end].iter().any(|token| matches!(token, Token::Value(_)))
            && !delimiter.is_empty()
            && !delimiter.starts_with('-')
            && delimiter.chars().all(|char| char.is_ascii_alphanumeric() || "_-.".contains(char));
        self.scan.edits.extend(quotes.iter().filter(|_| is_converted).map(|at| (*at, "")));
        self.tokens = &all[..end];
        while let Some((at, token)) = self.next() {
            match token {
                _ if quotes.is_empty() => {
                    self.unit((at, token), Quoting::HereDocument, &mut body)?;
                    continue;
                }
                Token::Char('$') if is_converted => drop(self.scan.edits.insert(at, r"\$")),
                Token::Char('`') if is_converted => drop(self.scan.edits.insert(at, r"\`")),
                Token::Char('\\') if is_converted => drop(self.scan.edits.insert(at, r"\\")),
                _ => {}
            }
            self.keep((at, token), if is_converted { Quoting::HereDocument } else { Quoting::Verbatim }, &mut body);
        }
        (self.tokens, self.at) = (all, after);
        if document.is_script { self.inner_script(&body) } else { Some(()) }
    }
}
