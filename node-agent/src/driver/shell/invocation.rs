//! Finds the scripts among the words of a command, whatever comes before the shell: `env`, `sudo`, `tini --`.

const POSIX_SHELLS: [&str; 12] =
    ["sh", "ash", "dash", "bash", "rbash", "ksh", "mksh", "zsh", "yash", "posh", "hush", "$SHELL"];
const OTHER_SHELLS: [&str; 3] = ["fish", "csh", "tcsh"];
/// They hand the word after `-c` to a shell.
const LAUNCHERS: [&str; 5] = ["su", "runuser", "sg", "flock", "script"];

#[derive(Clone, Copy)]
pub(super) enum Dialect {
    Posix,
    Other,
}

#[derive(Default)]
pub(super) struct Invocation {
    /// The shell whose options are being read.
    shell: Option<Options>,
    has_launcher: bool,
    follows_launchers_flag: bool,
    has_input_flag: bool,
}

struct Options {
    dialect: Dialect,
    has_command_flag: bool,
    /// How many of the next words belong to an option, as `pipefail` does to `-o`.
    owed: usize,
    have_ended: bool,
}

impl Invocation {
    /// Takes the next word, and says whether it is a script. After `-c`, one that `begins_with_value` is no option.
    pub fn read(&mut self, word: &str, begins_with_value: bool) -> Option<Dialect> {
        if std::mem::take(&mut self.follows_launchers_flag) {
            self.shell = None;
            return Some(Dialect::Posix);
        }
        let letters = word.strip_prefix('-').filter(|it| !it.starts_with('-')).unwrap_or_default();
        if let Some(mut options) = self.shell.take() {
            let may_be_option = !(options.have_ended || (begins_with_value && options.has_command_flag));
            let is_option = may_be_option && word.starts_with(['-', '+']);
            if options.owed > 0 || is_option {
                options.take(word, letters);
                self.has_input_flag |= letters.contains('s');
                self.shell = Some(options);
                return None;
            }
            if options.has_command_flag {
                return Some(options.dialect);
            }
        }
        self.follows_launchers_flag = self.has_launcher && (letters.ends_with('c') || word == "--command");
        let name = word.rsplit('/').next().unwrap_or_default().trim_end_matches("-static");
        let name = name.trim_end_matches(|char: char| char.is_ascii_digit() || ".-".contains(char));
        self.has_launcher |= LAUNCHERS.contains(&name);
        let dialect = (POSIX_SHELLS.contains(&name).then_some(Dialect::Posix))
            .or(OTHER_SHELLS.contains(&name).then_some(Dialect::Other));
        self.shell = dialect.map(|dialect| Options { dialect, has_command_flag: false, owed: 0, have_ended: false });
        None
    }

    /// After the last word: whether a shell takes its script from standard input.
    pub fn reads_input(&self) -> bool {
        self.shell.is_some() || self.has_input_flag
    }
}

impl Options {
    fn take(&mut self, word: &str, letters: &str) {
        match word {
            _ if self.owed > 0 => self.owed -= 1,
            "-" | "--" => self.have_ended = true,
            "--rcfile" | "--init-file" => self.owed = 1,
            "--command" => self.has_command_flag = true,
            _ if word.starts_with("--") => {}
            _ => {
                self.has_command_flag |= letters.contains('c');
                self.owed = word.matches(['o', 'O']).count();
            }
        }
    }
}
