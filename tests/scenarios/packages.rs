//! What users install forwards traffic, on a machine that does not have the checkout.
//!
//! The usual run packs the tests' own binary. The stages `packages` and `cargo-install` of
//! `cargo xtask test --full` make the real things first, and know their tests by name.

use std::{
    fs,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process::Command,
};

use lab::{Attach, Config, Lab, PATIENCE, Service, VIPS, binary, scaled, uninterrupted};
use nix::mount::{MsFlags, mount};
use serde_json::Value;
use xtask::package;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// One node with a Service's file, and no agent.
fn host() -> Lab {
    let lab = Lab::wire(Config { nodes: 1, ..Attach::Tc.into() });
    let service = Service::web(&lab.pods([0]));
    lab.write(&service.file(), &service.manifest());
    lab
}

fn target_dir() -> PathBuf {
    binary().ancestors().nth(2).unwrap().into()
}

/// In the lab's own mount namespace.
fn hide_the_checkout() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for dir in [&target_dir(), repository] {
        mount(Some("empty"), dir, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    }
    assert!(!repository.join("Cargo.toml").exists());
}

#[test]
fn the_tarball_and_the_deb_each_forward_traffic() {
    let lab = host();
    let stripped = lab.nodes[0].agent.path("penstock");
    run(Command::new("strip").arg(binary()).arg("-o").arg(&stripped));
    let packages = [package::tarball, package::deb];
    let [tarball, deb] =
        packages.map(|pack| pack(&stripped, stripped.parent().unwrap(), 1).unwrap());
    hide_the_checkout();
    install_and_try(&lab, &tarball, &deb);
}

#[test]
#[ignore = "--full"]
fn the_static_packages_and_the_image_each_forward_traffic() {
    let lab = host();
    let [copies, layout, root] = ["package", "oci", "image"].map(|it| lab.nodes[0].agent.path(it));
    run(Command::new("cp").arg("-R").arg(target_dir().join("package")).arg(&copies));
    hide_the_checkout();
    let find = |ending| {
        let mut files = fs::read_dir(&copies).unwrap().map(|entry| entry.unwrap().path());
        files.find(|file| file.to_string_lossy().ends_with(ending)).expect(ending)
    };
    install_and_try(&lab, &find(".tar.gz"), &find(".deb"));

    unpack(&find(".tar"), &layout, 0);
    let manifest: Value =
        fs::read_to_string(layout.join("manifest.json")).unwrap().parse().unwrap();
    unpack(&layout.join(manifest[0]["Layers"][0].as_str().unwrap()), &root, 0);
    assert_forwards(&lab, &root.join("penstock"));
    // The image would have any library that the binary needs.
    assert_eq!(run(Command::new("ls").arg("-A").arg(&root)), "penstock\n", "it is not static");
    run(Command::new("chroot").arg(&root).args(["/penstock", "--version"]));
}

#[test]
#[ignore = "--full"]
fn cargo_install_gives_a_binary_that_forwards_traffic() {
    let lab = host();
    let copy = lab.nodes[0].agent.path("penstock");
    fs::copy(target_dir().join("installed/bin/penstock"), &copy).unwrap();
    hide_the_checkout();
    assert_forwards(&lab, &copy);
}

fn unpack(archive: &Path, dir: &Path, stripping: u8) {
    fs::create_dir(dir).unwrap();
    let strip = format!("--strip-components={stripping}");
    run(Command::new("tar").args([&strip, "-xf"]).arg(archive).arg("-C").arg(dir));
}

fn install_and_try(lab: &Lab, tarball: &Path, deb: &Path) {
    let [local, root] = ["local", "root"].map(|it| lab.nodes[0].agent.path(it));
    unpack(tarball, &local, 1);
    fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
    let dpkg = || {
        let mut dpkg = Command::new("dpkg");
        dpkg.args(["--force-script-chrootless", "--log=/dev/null", "--root"]).arg(&root);
        dpkg
    };
    run(dpkg().arg("--install").arg(deb));

    for (prefix, meant_for) in [(local, "/usr/local"), (root.join("usr"), "/usr")] {
        let unit = fs::read_to_string(prefix.join("lib/systemd/system/penstock.service")).unwrap();
        assert!(unit.contains(&format!("\nExecStart={meant_for}/bin/penstock agent\n")));
        has_its_manual(&prefix);
        assert_forwards(lab, &prefix.join("bin/penstock"));
    }
    run(dpkg().args(["--purge", "penstock"]));
    assert!(!root.join("usr").exists());
}

/// Starts the agent as systemd would, and removes its traces afterwards.
fn assert_forwards(lab: &Lab, program: &Path) {
    let node = &lab.nodes[0];
    node.agent.set_binary(program.into());
    let (address, mut message) = (node.agent.path("notify"), [0; 64]);
    let systemd = UnixDatagram::bind(&address).unwrap();
    systemd.set_read_timeout(Some(scaled(PATIENCE))).unwrap();
    let mut agent = node.agent.command(&["agent", "--log=error"]);
    let mut agent = agent.current_dir("/").env("NOTIFY_SOCKET", &address).spawn().unwrap();
    let len = uninterrupted(|| systemd.recv(&mut message)).unwrap();
    assert_eq!(message[..len].trim_ascii(), b"READY=1");
    assert_eq!(lab.client.spread(VIPS[0], 3).len(), 1);

    agent.kill().and_then(|()| agent.wait()).and(fs::remove_file(address)).unwrap();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert!(lab.client.is_ignored_by(VIPS[0]));
}

fn has_its_manual(prefix: &Path) {
    let manual =
        run(Command::new("man").arg("-M").arg(prefix.join("share/man")).arg("penstock-doctor"));
    assert!(manual.contains("sudo penstock doctor"), "{manual}");
    let complete = r#"source "$0"; COMP_WORDS=(penstock doc); COMP_CWORD=1; _penstock penstock doc penstock; echo "$COMPREPLY""#;
    let script = prefix.join("share/bash-completion/completions/penstock");
    assert_eq!(run(Command::new("bash").args(["-c", complete]).arg(script)), "doctor\n");
}
