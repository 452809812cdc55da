//! Code that changes a kernel's directory, in each language.

use super::kernel::ContextSpec;

/// Code that enters the directory. Jupyter alone gets there only if its own root is `/`.
pub fn change_directory(spec: &ContextSpec) -> Option<String> {
    let path = spec.cwd.as_ref()?.to_str()?;
    match spec.language.as_str() {
        // A JSON string is also a Python string.
        "python" => Some(format!("__import__('os').chdir({})", serde_json::Value::from(path))),
        // The kernel types this at a terminal, where even a quoted tab has a meaning.
        "bash" => Some(format!(
            "cd -- $'{}'",
            path.bytes().map(|byte| format!("\\x{byte:02x}")).collect::<String>()
        )),
        _ => None,
    }
}
