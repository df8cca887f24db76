//! The manual: the tutorial's commands, and the links between the pages.

use drover_e2e::{Ran, Sandbox, binary, repository, until};

/// Takes the tutorial's cluster down if a step fails.
struct Reader(Sandbox);

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.run(&["cluster", "down"]);
    }
}

/// Whether `line` is `pattern`, in which `...` stands for anything. The width of a gap does not count.
fn is_like(line: &str, pattern: &str) -> bool {
    let [line, pattern] = [line, pattern].map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
    let mut parts = pattern.split("...");
    let rest = line.strip_prefix(parts.next().unwrap_or_default());
    let rest = rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some_and(|rest| rest.is_empty() || pattern.ends_with("..."))
}

/// Each `sh` block must succeed, and print the lines of the `text` block that follows it, in their order.
#[test]
fn the_tutorials_commands_do_what_it_says() {
    let reader = Reader(Sandbox::create());
    let path = format!("{}:{}", binary().parent().unwrap().display(), std::env::var("PATH").unwrap());
    let tutorial = std::fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let run = |script: &str| {
        let script = format!("exec 2>&1\n{script}");
        let mut shell = reader.0.command_of("timeout".as_ref(), &["90", "sh", "-ec", &script]);
        Ran::of(shell.env("PATH", &path), b"").succeeds()
    };
    let (mut script, mut printed, mut steps) = ("", String::new(), 0);
    for (language, block) in tutorial.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        if language == "sh" {
            (script, printed, steps) = (block, run(block), steps + 1);
            continue;
        }
        assert_eq!(language, "text");
        // A test is quicker than a reader, so it may have to look again.
        let last = script.lines().last().unwrap();
        let look = Some(last).filter(|line| line.starts_with("drover get ") || line.starts_with("drover why "));
        until(&format!("{last} prints\n{block}and not\n{printed}"), || {
            let mut lines = printed.lines();
            let is_shown = block.lines().all(|pattern| lines.any(|line| is_like(line, pattern)));
            if !is_shown {
                printed += &run(look.unwrap_or_else(|| panic!("expected\n{block}in\n{printed}")));
            }
            is_shown
        });
    }
    assert!(steps >= 8 && reader.0.task_processes().is_empty() && !reader.0.path("state/drover").exists());
}

#[test]
fn every_link_of_the_manual_leads_somewhere_and_every_page_is_listed() {
    let anchor = |heading: &str| {
        let kept =
            heading.trim_start_matches('#').trim().chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let readme = repository().join("README.md");
    let pages = repository().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<_> = pages.filter(|path| path.extension().is_some_and(|it| it == "md")).collect();
    let (contents, mut faults) = (std::fs::read_to_string(&readme).unwrap(), Vec::new());
    let unlisted =
        pages.iter().filter(|page| !contents.contains(&format!("(docs/{})", page.file_name().unwrap().display())));
    faults.extend(unlisted.map(|page| format!("the README lacks {}", page.display())));
    for page in pages.iter().chain([&readme, &repository().join("CHANGELOG.md")]) {
        let text = std::fs::read_to_string(page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists() || !(wanted.is_empty() || std::fs::read_to_string(target).is_ok_and(has_heading)) {
                faults.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
