use chitchat::{ChitchatId, ChitchatMessage, Deserializable, Serializable};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use super::{
    Key, Keys, NodeState,
    aead::Cipher,
    transport::{Decoder, Message, datagrams, suspicion},
};
use crate::fuzz::{damaged, damaged_text, quick};

/// One of each kind.
const ENTRIES: &[(&str, &str)] = &[
    ("forwarding", "true"),
    ("network", r#"{"addresses":["192.0.2.11"],"forwards":[true,false],"subnets":["fd00::/64"]}"#),
    ("failures:a/b", r#"[{"protocol":"TCP","backend":"10.0.0.2:80","down":true,"error":"no"}]"#),
    (r#"load:{"address":"::1","port":80,"protocol":"UDP"}"#, r#"{"[::2]:8080":4294967295}"#),
    ("lacks:a/c", "1"),
    ("holds:192.0.2.200", r#"{"term":7,"is_quorate":true,"is_offered":false}"#),
    ("policies", "1"),
    ("elects", "1"),
    ("draining", "1"),
    ("keys", r#"{"newest":"0badcafe","sending":"600df00d","accepts_two":true}"#),
];

fn entry() -> impl Strategy<Value = (String, String)> {
    select(ENTRIES).prop_flat_map(|(key, value)| {
        // `chitchat` panics as it stores a key that starts with more than one byte of UTF-8.
        let key = damaged_text(Just(key.to_owned()))
            .prop_map(|key| key.trim_start_matches(|c: char| !c.is_ascii()).to_owned());
        (key, damaged_text(Just(value.to_owned())))
    })
}

/// In the library's format, with blocks that are not compressed so that damage gets to the fields.
fn gossip() -> impl Strategy<Value = Vec<u8>> {
    (0..3u8, any::<[u64; 3]>(), vec(select(ENTRIES), 0..3)).prop_map(|(kind, numbers, entries)| {
        let node = ChitchatId::new("n2", 1, ([192, 0, 2, 12], 7681).into()).serialize_to_vec();
        let numbers = numbers.map(u64::to_le_bytes).concat();
        let text = |text: &str| text.to_owned().serialize_to_vec();
        let digest = [&[1, 0], &node[..], &numbers].concat();
        let mut steps = [&[0], &node[..], &numbers[..16]].concat();
        for (version, (key, value)) in (1u64..).zip(entries) {
            steps.extend(
                [vec![1], text(key), text(value), version.to_le_bytes().into(), vec![0]].concat(),
            );
        }
        let delta = [&[2][..], &(steps.len() as u16).to_le_bytes(), &steps, &[0]].concat();
        let body = match kind {
            0 => [digest, text("penstock")].concat(),
            1 => [digest, delta].concat(),
            _ => delta,
        };
        [&45_139u16.to_le_bytes()[..], &[0, kind], &body].concat()
    })
}

fn key(byte: u8) -> Key {
    Key::derive(&[byte; 32])
}

fn state(entries: impl IntoIterator<Item = (String, String)>) -> chitchat::NodeState {
    let mut state = chitchat::NodeState::for_test();
    entries.into_iter().for_each(|(key, value)| state.set(key, value));
    state
}

proptest! {
    #![proptest_config(quick(500))]

    #[test]
    fn only_what_was_encrypted_with_our_key_decodes(
        message in vec(any::<u8>(), 0..40),
        is_ours in any::<bool>(),
        change in proptest::option::of((any::<Index>(), 1..=255u8)),
        noise in vec((0..6u8, vec(any::<u8>(), 0..60)), 0..3),
    ) {
        let (keys, mut decoder) = (Keys::from(key(1)), Decoder::default());
        for (kind, rest) in noise {
            prop_assert!(decoder.decode(&[vec![kind], rest].concat(), &keys).is_none());
        }
        let mut datagram = datagrams(&message, &key(if is_ours { 1 } else { 2 })).unwrap().remove(0);
        if let Some((at, bits)) = change {
            // The first byte only tells how the rest is packed.
            *at.get_mut(&mut datagram[1..]) ^= bits;
        }
        let expected = (is_ours && change.is_none()).then_some(Message::Gossip(message));
        prop_assert_eq!(decoder.decode(&datagram, &keys).map(|(message, _)| message), expected);
    }

    #[test]
    fn a_suspicion_is_a_list_of_names_or_nothing(names in damaged(Just(br#"["n2","n3"]"#.to_vec()))) {
        let (keys, kind) = (Keys::from(key(1)), suspicion(&[], &key(1)).unwrap()[0]);
        let datagram = [vec![kind], Cipher::new(key(1).membership).encrypt(&names).unwrap()].concat();
        let decoded = Decoder::default().decode(&datagram, &keys).map(|(message, _)| message);
        prop_assert_eq!(decoded, serde_json::from_slice(&names).ok().map(Message::Suspicion));
    }

    #[test]
    fn damaged_gossip_is_read_or_refused(
        (valid, bytes) in gossip().prop_flat_map(|valid| (Just(valid.clone()), damaged(Just(valid)))),
    ) {
        let read = |bytes: &[u8]| ChitchatMessage::deserialize(&mut &*bytes).ok();
        prop_assert!(read(&valid).is_some());
        prop_assert!(read(&bytes).is_none() || !valid[..valid.len() - 1].starts_with(&bytes));
    }

    #[test]
    fn a_damaged_entry_costs_no_other_and_what_is_read_can_be_written(added in vec(entry(), 1..4)) {
        let sound = ENTRIES[..2].iter().map(|(key, value)| (key.to_string(), value.to_string()));
        let read = NodeState::read(&state(sound.chain(added.clone())));
        prop_assert!(read.is_some() || added.iter().any(|(key, _)| key == "network"));
        if let Some(mut read) = read {
            // A name with no namespace is spelt otherwise, and matches no Service.
            read.unserved.retain(|name| !name.namespace.is_empty());
            read.reports.retain(|name, _| !name.namespace.is_empty());
            prop_assert_eq!(NodeState::read(&state(read.entries())), Some(read));
        }
    }
}
