//! Runs the calling test again in a process of its own.

use std::process::Command;

const MARKER: &str = "STREAMALLOC_TEST_CHILD";

/// `body` must be a closure written directly in a test, whose name it is found by. The child must
/// exit with success and print no error. `prepare` runs only in the parent, and its result lives
/// until the child has exited.
pub fn in_child_with<T, F: FnOnce()>(prepare: impl FnOnce(&mut Command) -> T, body: F) {
    if std::env::var_os(MARKER).is_some() {
        println!("{MARKER}");
        return body();
    }
    let (_crate, path) = std::any::type_name::<F>().split_once("::").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([path.trim_end_matches("::{{closure}}"), "--exact", "--include-ignored"]);
    let _prepared = prepare(command.arg("--nocapture").env(MARKER, "1"));
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let passed = output.status.success() && out.contains(MARKER) && errors.is_empty();
    assert!(passed, "{}\n{out}\n{errors}", output.status);
}

pub fn in_child(body: impl FnOnce()) {
    in_child_with(|_| (), body);
}
