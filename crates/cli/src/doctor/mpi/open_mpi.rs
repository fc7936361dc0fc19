//! Open MPI, as `ompi_info` describes it. That has read the parameter files too.

use std::path::Path;

use super::{Bounds, Build, Setting, Stray};

const REBUILD: &str = "use an Open MPI that was built with --with-ofi=DIR";

pub fn describe(tool: &Path, setting: Setting, bounds: &Bounds) -> Result<Build, String> {
    let output = bounds.run(setting.command(tool).args(["--all", "--parsable"]));
    output.ending.map_err(|why| why.to_string())?;
    let after = |start: &str| output.stdout.lines().find_map(|line| line.strip_prefix(start));
    let field = |name: &str| after(&format!("{name}:")).ok_or(format!("prints no {name}"));
    let has = |framework: &str, component: &str| {
        after(&format!("mca:{framework}:{component}:version:")).is_some()
    };
    let strays = setting.pins("OMPI_MCA_").filter_map(|(variable, pinned)| {
        let name = variable.strip_prefix("OMPI_MCA_")?;
        // A parameter that isn't listed belongs to a component that wasn't built.
        let marker = format!(":param:{name}:value:");
        let value = output.stdout.lines().find_map(|line| Some(line.split_once(&marker)?.1))?;
        let value = value.trim_matches('"');
        let shown = Some(value.to_owned()).filter(|value| !value.is_empty());
        let holds = holds(pinned, value, name, |component| has(name, component));
        (!holds).then_some(Stray { variable, pinned, value: shown })
    });
    let plugin = Path::new(field("path:pkglibdir")?).join("mca_btl_ofi.so");
    let whole = Path::new(field("path:libdir")?).join("libmpi.so");
    Ok(Build {
        name: format!("Open MPI {}", field("ompi:version:full")?),
        lack: (!has("btl", "ofi")).then(|| ("has no btl/ofi that loads".into(), REBUILD)),
        // Without its development files there is only libmpi.so.N, which the tool links.
        caller: [plugin, whole].into_iter().find(|it| it.exists()).unwrap_or(tool.into()),
        libfabric: None,
        library: None,
        strays: strays.collect(),
    })
}

/// Whether `value` keeps traffic on the provider as well as `pinned` does.
fn holds(pinned: &str, value: &str, name: &str, is_built: impl Fn(&str) -> bool) -> bool {
    let admits = |list: &str, component: &str| match list.strip_prefix('^') {
        Some(excluded) => !excluded.split(',').any(|it| it == component),
        None => list.is_empty() || list.split(',').any(|it| it == component),
    };
    match pinned.strip_prefix('^') {
        Some(barred) => barred.split(',').all(|it| !is_built(it) || !admits(value, it)),
        None if pinned == "0" => ["0", "false"].contains(&value),
        None if name.ends_with("_priority") => {
            matches!((value.parse::<i32>(), pinned.parse()), (Ok(it), Ok(most)) if it <= most)
        }
        None => value.split(',').all(|component| admits(pinned, component)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_holds_if_it_admits_nothing_more_than_the_pin() {
        let built = |pinned, value| holds(pinned, value, "btl", |_| true);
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
            assert!(holds("^ucx", value, "osc", |_| false), "{value}");
        }
    }
}
