//! The images that every node imports. Nothing in the lab can pull one.

use std::{fs, path::Path, process::Command};

use xtask::image::{Image, PENSTOCK};

use crate::{DIR, binary, netns::attempt};

pub const SANDBOX: &str = "localhost/sandbox:1";
pub const SERVER: &str = "localhost/server:1";
pub const BIRD: &str = "localhost/bird:1";

pub fn write(with_bird: bool) {
    let dir = Path::new(DIR).join("images");
    fs::create_dir(&dir).unwrap();
    let [penstock, pod] = ["penstock", "pod"].map(|program| {
        // Most of a debug build is symbols, and each node would keep two copies in memory.
        let (built, stripped) = (binary().with_file_name(program), dir.join(program));
        attempt(Command::new("strip").arg(built).arg("-o").arg(&stripped), "").unwrap();
        Image::of(&stripped).unwrap()
    });
    let add = |file, image: &Image, name, arguments| {
        fs::write(dir.join(file), image.archive(name, arguments).unwrap()).unwrap();
    };
    add("penstock.tar", &penstock, PENSTOCK, &[]);
    add("sandbox.tar", &pod, SANDBOX, &["sandbox"]);
    add("server.tar", &pod, SERVER, &[]);
    if with_bird {
        let bird = attempt(Command::new("sh").args(["-c", "command -v bird"]), "").unwrap();
        add("bird.tar", &Image::of(Path::new(bird.trim())).unwrap(), BIRD, &[]);
    }
}
