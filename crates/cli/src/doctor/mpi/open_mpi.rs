//! Open MPI, as `ompi_info` describes it. That tool has read the parameter files too.

use std::path::Path;

use super::installation::{Bypass, Installation};
use crate::doctor::context::Context;
use crate::doctor::runner::Runner;

const REBUILD: &str = "use an Open MPI that was built with --with-ofi=DIR";

pub fn describe(tool: &Path, context: Context, runner: &Runner) -> Result<Installation, String> {
    let output = runner.run(context.command(tool).args(["--all", "--parsable"]));
    if let Some(why) = output.failure {
        return Err(why);
    }
    let after = |start: &str| output.stdout.lines().find_map(|line| line.strip_prefix(start));
    let field = |name: &str| after(&format!("{name}:")).ok_or(format!("prints no {name}"));
    let has = |framework: &str, component: &str| {
        after(&format!("mca:{framework}:{component}:version:")).is_some()
    };
    let bypasses = Context::forced("OMPI_MCA_").filter_map(|(variable, forced)| {
        let name = variable.strip_prefix("OMPI_MCA_")?;
        // A parameter that isn't listed belongs to a component that wasn't built.
        let marker = format!(":param:{name}:value:");
        let value = output.stdout.lines().find_map(|line| Some(line.split_once(&marker)?.1))?;
        let value = value.trim_matches('"');
        let shown = Some(value.to_owned()).filter(|value| !value.is_empty());
        let is_safe = is_safe(forced, value, name, |component| has(name, component));
        (!is_safe).then_some(Bypass { variable, forced, value: shown })
    });
    let plugin = Path::new(field("path:pkglibdir")?).join("mca_btl_ofi.so");
    let whole = Path::new(field("path:libdir")?).join("libmpi.so");
    Ok(Installation {
        name: format!("Open MPI {}", field("ompi:version:full")?),
        unsupported: (!has("btl", "ofi")).then(|| ("has no btl/ofi that loads".into(), REBUILD)),
        // Without its development files there is only libmpi.so.N, which the tool links.
        libfabric_user: [plugin, whole]
            .into_iter()
            .find(|file| file.exists())
            .unwrap_or(tool.into()),
        libfabric: None,
        library: None,
        bypasses: bypasses.collect(),
    })
}

/// Whether `value` keeps traffic on the provider as well as `forced` does.
fn is_safe(forced: &str, value: &str, name: &str, is_built: impl Fn(&str) -> bool) -> bool {
    let admits = |list: &str, component: &str| match list.strip_prefix('^') {
        Some(excluded) => !excluded.split(',').any(|entry| entry == component),
        None => list.is_empty() || list.split(',').any(|entry| entry == component),
    };
    match forced.strip_prefix('^') {
        Some(barred) => barred.split(',').all(|name| !is_built(name) || !admits(value, name)),
        None if forced == "0" => ["0", "false"].contains(&value),
        None if name.ends_with("_priority") => {
            matches!((value.parse::<i32>(), forced.parse()), (Ok(value), Ok(max)) if value <= max)
        }
        None => value.split(',').all(|component| admits(forced, component)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_safe_if_it_admits_no_more_than_the_forced_one() {
        let built = |forced, value| is_safe(forced, value, "btl", |_| true);
        for value in ["self,ofi", "ofi,self", "self"] {
            assert!(built("self,ofi", value), "{value}");
        }
        for value in ["", "self,tcp", "^tcp", "^self,ofi"] {
            assert!(!built("self,ofi", value), "{value}");
        }
        for value in ["^ucx", "^pt2pt,ucx", "rdma"] {
            assert!(built("^ucx", value), "{value}");
        }
        for value in ["", "^pt2pt", "rdma,ucx"] {
            assert!(!built("^ucx", value), "{value}");
            assert!(is_safe("^ucx", value, "osc", |_| false), "{value}");
        }
    }
}
