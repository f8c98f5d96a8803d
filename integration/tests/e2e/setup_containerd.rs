//! `berth setup containerd`, on files shaped like those of real nodes.

use anyhow::Result;
use berth_integration::{IMAGE, Options, Pod, TestEnv};

use crate::{IDLE, MASK, assert_contains};

const MAIN: &str = "/run/containerd.toml";
const DROP_IN: &str = "/run/conf.d/berth.toml";
/// The releases, and the versions of the format that they read.
const FORMATS: [(&str, u32); 3] =
    [("containerd-1.7", 2), ("containerd-2.1", 2), ("containerd-2.1", 3)];
const IMPORTS: &str = "imports = ['/run/conf.d/*.toml']";
const SYSTEMD: &str = "[CRI.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
[CRI.containerd.runtimes.runc.options]
SystemdCgroup = true
";
const LIKE_EKS: &str = "[CRI.containerd]
default_runtime_name = 'runc'

[CRI.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
base_runtime_spec = '/run/base-spec.json'

[CRI.containerd.runtimes.runc.options]
BinaryName = '/usr/sbin/runc'
SystemdCgroup = true
";
const LIKE_GKE: &str = "[CRI.containerd]
  default_runtime_name = 'runc'
[CRI.containerd.runtimes.runc]
  runtime_type = 'io.containerd.runc.v2'
  pod_annotations = ['example.com/*']
[CRI.containerd.runtimes.runc.options]
  SystemdCgroup = true
# Sandboxed pods.
[CRI.containerd.runtimes.gvisor]
  runtime_type = 'io.containerd.runsc.v1'
[CRI.containerd.runtimes.gvisor.options]
  ConfigPath = '/run/runsc.toml'
";
const LIKE_NVIDIA: &str = "[CRI.containerd]
default_runtime_name = 'nvidia'
[CRI.containerd.runtimes.nvidia]
runtime_type = 'io.containerd.runc.v2'
container_annotations = ['cdi.k8s.io/*']
[CRI.containerd.runtimes.nvidia.options]
BinaryName = '/run/gpu-runtime'
SystemdCgroup = true
";

/// A Kubernetes node whose containerd is stopped, and the format version of its configuration
/// files.
struct Node(TestEnv, u32);

impl Node {
    fn new((containerd, version): (&str, u32)) -> Result<Self> {
        let options =
            Options { containerd, cri: true, systemd: false, engine: "auto", ..Options::default() };
        let env = TestEnv::with(options)?;
        env.import_image("k8s.io").and_then(|()| env.stop_containerd("TERM"))?;
        Ok(Self(env, version))
    }

    /// Writes a file that has what CRI needs in a sandbox. `CRI` stands for that plugin's table.
    fn write(&self, path: &str, top: &str, tables: &str) -> Result<()> {
        let (plugin, image) = match self.1 {
            2 => ("io.containerd.grpc.v1.cri", "sandbox_image"),
            _ => (
                "io.containerd.cri.v1.runtime",
                "[plugins.'io.containerd.cri.v1.images']\npinned_images.sandbox",
            ),
        };
        let text = format!(
            "{top}\nversion = {}\n\
             disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri', 'io.containerd.snapshotter.v1.aufs']\n\
             [CRI]\nrestrict_oom_score_adj = true\ncni = {{ conf_dir = '/run/cni/conf', bin_dir = '/run/cni/bin' }}\n\
             {image} = '{IMAGE}'\n{tables}",
            self.1
        );
        self.0.write(path, text.replace("[CRI", &format!("[plugins.\"{plugin}\"")))
    }

    /// Runs `berth setup containerd`, and returns its stdout and stderr.
    fn setup(&self, flags: &str, file: &str) -> Result<String> {
        self.0.berth(&format!("setup containerd {flags} --file {file} 2>&1"))?.ok()
    }

    fn assert_refused(&self, file: &str, parts: &[&str]) -> Result<()> {
        let all =
            || self.0.sh(&format!("ls -A /run/tmp; tail -n +1 {MAIN}* /run/conf.d/* || true"));
        let before = all()?;
        let result = self.0.berth(&format!("setup containerd --write --file {file}"))?;
        assert!(
            result.status == 1 && parts.iter().all(|it| result.stderr.contains(it)),
            "{result:?}"
        );
        assert_eq!(all()?, before);
        Ok(())
    }

    fn texts(&self) -> Result<String> {
        self.0.sh(&format!("shopt -s nullglob; tail -n +1 {MAIN} /run/conf.d/*.toml"))
    }

    /// berth's handler, as containerd prints it.
    fn handler(&self) -> Result<String> {
        let section = r"awk '/^ *\[/ { on = /runtimes\.berth[].]/ } on'";
        let section = self.0.sh(&format!("containerd -c {MAIN} config dump | {section}"))?;
        Ok(section.replace('\'', "\"").replace(' ', ""))
    }

    /// Starts containerd and a reserved container. Returns its engine, and a script's output in it.
    fn run_pod(&self, handler: &str, script: &str) -> Result<[String; 2]> {
        self.0.start_containerd()?;
        let pod = Pod::run(&self.0, handler, "p", &[("berth.cores/app", "1")])?;
        let app = pod.start("app", 1, IDLE)?;
        assert_eq!(app.probe(MASK, 60)?.ok()?, "1");
        let engine = self.0.berth_json(&format!("ps {}", app.id))?[0]["engine"].clone();
        let printed = app.probe(script, 60)?.ok()?;
        assert!(!self.0.berth("doctor")?.ok()?.contains("has not loaded"));
        if self.0.sh("containerd --version")?.contains("containerd/v2") {
            assert_eq!(self.0.cgroup_driver()?, "systemd");
        }
        pod.remove().and_then(|()| self.0.stop_containerd("TERM"))?;
        Ok([engine.as_str().unwrap_or_default().to_owned(), printed])
    }

    /// Makes berth the default, runs a pod under it, and takes it out again.
    fn round_trip(&self, file: &str, has: &[&str], script: &str) -> Result<[String; 2]> {
        let before = self.texts()?;
        self.setup("--write --default", file)?;
        assert_contains(&self.setup("--write --default", file)?, "already set up");
        let handler = self.handler()?;
        has.iter().chain(&["SystemdCgroup=true"]).for_each(|part| assert_contains(&handler, part));
        let result = self.run_pod("", script)?;
        self.setup("--remove", file)?;
        assert_eq!(self.texts()?, before);
        Ok(result)
    }
}

#[test]
fn berth_keeps_what_the_default_handler_has_on_nodes_of_kubeadm_eks_and_gke() -> Result<()> {
    for format in FORMATS {
        let node = Node::new(format)?;
        node.0.start_containerd()?;
        let mut spec: serde_json::Value =
            serde_json::from_str(&node.0.ctr("oci spec", &[])?.ok()?)?;
        node.0.stop_containerd("TERM")?;

        // kubeadm's manual has the operator edit containerd's dump, which in 1.x imports itself.
        node.write(MAIN, "", SYSTEMD)?;
        node.0.sh(&format!("all=$(containerd -c {MAIN} config dump); echo \"$all\" >{MAIN}"))?;
        assert_eq!(node.round_trip(MAIN, &[], "true")?[0], "native");

        spec["process"]["rlimits"] =
            serde_json::json!([{"type": "RLIMIT_NOFILE", "hard": 777, "soft": 777}]);
        node.0.write("/run/base-spec.json", spec.to_string())?;
        node.write(MAIN, IMPORTS, LIKE_EKS)?;
        assert_eq!(node.round_trip(MAIN, &[], "ulimit -n")?, ["native", "777"]);

        node.write(MAIN, "required_plugins = ['io.containerd.grpc.v1.cri']", LIKE_GKE)?;
        node.round_trip(MAIN, &[r#"["example.com/*","berth.*","berth.*/*"]"#], "true")?;
    }
    Ok(())
}

#[test]
fn a_default_that_wraps_runc_in_a_drop_in_is_kept_and_delegated_to() -> Result<()> {
    for format in FORMATS {
        let node = Node::new(format)?;
        node.0.sh(
            r#"printf '#!/bin/sh\nexec runc "$@"' >/run/gpu-runtime; chmod +x /run/gpu-runtime"#,
        )?;
        node.write(MAIN, IMPORTS, SYSTEMD)?;
        node.write("/run/conf.d/99-nvidia.toml", "", &format!("{LIKE_NVIDIA}{SYSTEMD}"))?;
        assert_contains(&node.setup("", MAIN)?, "will be delegated");
        assert_eq!(node.round_trip(MAIN, &["cdi.k8s.io/*"], "true")?[0], "gpu-runtime");
    }
    Ok(())
}

#[test]
fn a_version_2_file_that_imports_version_3_gets_a_handler_that_works() -> Result<()> {
    let mut node = Node::new(FORMATS[1])?;
    node.write(MAIN, IMPORTS, SYSTEMD)?;
    node.1 = 3;
    node.write("/run/conf.d/10-newer.toml", "", SYSTEMD)?;
    assert_contains(&node.setup("--write", MAIN)?, "ignores the handlers under");
    assert_eq!(node.run_pod("berth", "true")?[0], "native");
    Ok(())
}

#[test]
fn doctor_finds_a_handler_that_a_later_import_hides_and_setup_fixes_that() -> Result<()> {
    let node = Node::new(FORMATS[0])?;
    node.write(MAIN, IMPORTS, SYSTEMD).and_then(|()| node.setup("--write", MAIN))?;
    node.write("/run/conf.d/later.toml", "", SYSTEMD)?;
    node.0.start_containerd()?;
    assert_contains(&node.0.berth("doctor")?.ok()?, "ignores berth's handler in");
    node.0.stop_containerd("TERM").and_then(|()| node.setup("--write", MAIN))?;
    node.run_pod("berth", "true").map(drop)
}

#[test]
fn a_drop_in_is_refused_where_it_would_replace_the_cri_section() -> Result<()> {
    for format in FORMATS {
        let node = Node::new(format)?;
        node.write(MAIN, IMPORTS, SYSTEMD)?;
        match format.0 {
            "containerd-1.7" => node.assert_refused(DROP_IN, &["whole CRI section", MAIN])?,
            _ => assert_eq!(node.round_trip(DROP_IN, &[], "true")?[0], "native"),
        }
    }
    Ok(())
}

#[test]
fn a_file_that_k3s_generates_is_refused_and_the_advice_works() -> Result<()> {
    for format in FORMATS {
        let node = Node::new(format)?;
        let header = "# Generated at each start. DO NOT EDIT. Use config.toml.tmpl.";
        node.write(MAIN, &format!("{header}\n{IMPORTS}"), SYSTEMD)?;
        if format.0 == "containerd-1.7" {
            node.assert_refused(
                MAIN,
                &["is generated", "/run/config.toml.tmpl", "prints the handler"],
            )?;
            node.0
                .berth(&format!(
                    "setup containerd --file {MAIN} >/run/printed; cat /run/printed >>{MAIN}"
                ))?
                .ok()?;
        } else {
            node.assert_refused(MAIN, &["is generated", &format!("--file {DROP_IN}")])?;
            node.setup("--write", DROP_IN)?;
        }
        assert_contains(&node.handler()?, "SystemdCgroup=true");
        assert_contains(&node.setup("--write", MAIN)?, "already set up");
        node.run_pod("berth", "true")?;
    }
    Ok(())
}

#[test]
fn a_file_that_disables_cri_is_set_up_with_a_warning() -> Result<()> {
    for containerd in berth_integration::CONTAINERDS {
        let node = Node(TestEnv::with(Options { containerd, ..Options::default() })?, 2);
        node.0.sh(&format!("sed -i '/containerd.runtimes.berth/,$d' {MAIN}"))?;
        assert_contains(&node.setup("--write --default", MAIN)?, "turns CRI off");
        assert_contains(&node.setup("--remove", MAIN)?, "the default handler is now \"runc\"");
    }
    Ok(())
}

#[test]
fn what_containerd_cannot_read_is_not_written() -> Result<()> {
    for format in FORMATS {
        let node = Node::new(format)?;
        node.write(MAIN, "oom_score = 'high'", SYSTEMD)?;
        node.assert_refused(MAIN, &["config dump fails even without berth's change"])?;

        // This containerd reads the file as it is, and no other.
        node.write(MAIN, "", SYSTEMD)?;
        let script = format!(
            "#!/bin/sh\ncase $* in --version | *{MAIN}*) exec {} \"$@\" ;; esac\necho too new >&2; exit 1",
            node.0.sh("command -v containerd")?
        );
        node.0.write("/run/strict/containerd", script)?;
        let before = node.texts()?;
        let output = node.0.sh(&format!(
            "chmod +x /run/strict/*; ! PATH=/run/strict:$PATH berth setup containerd --write --file {MAIN} 2>&1"
        ))?;
        assert_contains(&output, "refuses the result: too new");
        assert_eq!((node.texts()?, node.0.sh(&format!("echo {MAIN}*"))?), (before, MAIN.into()));

        node.write(MAIN, "\u{feff}", SYSTEMD)?;
        match format.0 {
            "containerd-1.7" => assert_contains(&node.setup("--write", MAIN)?, "changed"),
            _ => node.assert_refused(MAIN, &["byte order mark"])?,
        }
    }
    Ok(())
}

#[test]
fn a_handler_that_names_another_copy_of_the_shim_gets_a_warning() -> Result<()> {
    let env = TestEnv::new()?;
    let example =
        berth_integration::read_example("containerd-v3.toml")?.replace("/usr/bin/", "/old/");
    env.write("/run/etc/config.toml", format!("version = 3\n{example}"))?;
    let result = env.berth("setup containerd --file /run/etc/config.toml --write")?;
    assert_contains(&result.stderr, r#"keeps runtime_path = "/old/containerd-shim-berth-v2""#);
    Ok(())
}
