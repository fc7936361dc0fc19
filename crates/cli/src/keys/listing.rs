//! The output of `authkey key list`.

use std::time::SystemTime;

use authkey_proto::shared::{KeyListing, Member};
use serde_json::{Value, json};

/// A line for each key, and under it an indented one for each member.
pub fn text(keys: &[KeyListing]) -> String {
    let mut text = String::new();
    for KeyListing { key, expires, members } in keys {
        text += &format!("{key} until {}\n", time(*expires));
        text.extend(members.iter().map(|(who, until)| format!("  {who} until {}\n", time(*until))));
    }
    text
}

pub fn json(keys: &[KeyListing]) -> String {
    let member = |(who, until): &(Member, SystemTime)| match who {
        Member::Job(job) => json!({ "job": job, "expires": time(*until) }),
        Member::Uid(uid) => json!({ "uid": uid, "expires": time(*until) }),
    };
    let key = |KeyListing { key, expires, members }: &KeyListing| {
        json!({
            "key": key.to_string(),
            "id": key.id(),
            "expires": time(*expires),
            "members": members.iter().map(member).collect::<Value>(),
        })
    };
    format!("{}\n", keys.iter().map(key).collect::<Value>())
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
