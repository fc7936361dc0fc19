use super::*;

fn admissions(text: &str) -> Result<Vec<Admission>> {
    Ok(super::admissions(text)?.rows)
}

fn bindings(text: &str) -> Result<Vec<(NodeName, Interface, Binding)>> {
    Ok(super::bindings(text)?.rows)
}

#[test]
fn a_spreadsheets_error_is_no_comment() {
    let (node, port) = (format!("n1,{}", "ab".repeat(32)), "dpu1,p0,n1,02:00:00:00:00:01");
    assert_eq!(admissions(&format!("{node},#none,192.0.2.1")).unwrap().len(), 1);
    assert_eq!(bindings(&format!("{port},192.0.2.1,# was #N/A")).unwrap().len(), 1);
    let errors = [
        admissions(&format!("{node},#N/A,192.0.2.1")).unwrap_err(),
        bindings(&format!("{port},192.0.2.1\t#REF!")).unwrap_err(),
    ];
    for (error, cell) in errors.iter().zip(["#N/A", "#REF!"]) {
        assert!(
            error.to_string().starts_with(&format!("line 1: {cell:?} is a spreadsheet")),
            "{error}"
        );
    }
}

#[test]
fn a_list_may_come_from_a_spreadsheet() {
    let ek = "aB".repeat(32);
    let expected = admissions(&format!("n1 {ek} 192.0.2.1 ::2")).unwrap();
    assert_eq!((expected.len(), expected[0].addresses.len()), (1, 2));
    for text in [
        format!("\"# a, b\",,\nn1,{ek},192.0.2.1,::2\n"),
        format!("# ours\n\n\"n1\",\"{ek}\",192.0.2.1,::2,\n"),
        format!("n1,{ek},\"192.0.2.1\r\n::2\"\r\n"),
        format!("\"n1\";\"{ek}\";\"192.0.2.1\";\"::2\"\r# a, \"b\r"),
        format!("n1;{}\t192.0.2.1 ::2 # rack 4", ["AB"; 32].join(":")),
    ] {
        assert_eq!(admissions(&text).unwrap(), expected);
    }
    for (text, fault) in
        [("", "it lists no"), ("\nn1 abc", "line 2: a fingerprint"), ("n1", "line 1")]
    {
        assert!(admissions(text).unwrap_err().to_string().starts_with(fault), "{text}");
    }
}

#[test]
fn a_stray_quote_hides_no_line() {
    let ek = "ab".repeat(32);
    assert_eq!(admissions(&format!("n1,\"{ek}\nn2,{ek}\n")).unwrap().len(), 2);
}

#[test]
fn a_bindings_fields_are_told_apart_by_their_form() {
    let all = bindings("d1,pf0hpf,n1,10.0.0.1,7,02:00:00:00:00:01,fd00::1 # rack 4").unwrap();
    let [(name, port, Binding { host, macs, addresses, vlans })] = &all[..] else { panic!() };
    assert_eq!(format!("{name} {port} {host}"), "d1 pf0hpf n1");
    assert_eq!((macs.len(), addresses.len(), vlans.len()), (1, 2, 1));
    for (text, fault) in [
        ("# none", "it lists no"),
        ("d1 p0", "line 1: write"),
        ("\nd1 p0 n1 4096", "line 2: \"4096\" is not"),
        ("d1 p0 n1 10.0.0.0/8", "line 1: \"10.0.0.0/8\" is a network"),
    ] {
        assert!(bindings(text).unwrap_err().to_string().starts_with(fault), "{text}");
    }
}

#[test]
fn a_node_takes_its_own_token_and_no_error_repeats_one() {
    let text = |digit: &str| format!("authkey-token-1-{}", digit.repeat(64));
    let of = |list: &str| {
        token(list, &"n2".parse().unwrap())
            .map(|token| token.map(|token| token.reveal()).unwrap_or_default())
    };
    assert_eq!(of(&format!("n1 {}\nn2 {}\n", text("1"), text("2"))).unwrap(), text("2"));
    assert_eq!(of(&text("3")).unwrap(), text("3"));
    assert_eq!(of(&format!("n1 {}", text("7"))).unwrap(), "");
    for bad in [format!("n2 {}7", text("7")), text("7") + "7"] {
        assert!(!of(&bad).unwrap_err().to_string().contains("777"));
    }
}

/// Fills in the fingerprints `EK1` and `EK2`.
fn with_keys(text: &str) -> String {
    text.replace("EK1", &"a1".repeat(32)).replace("EK2", &"b2".repeat(32))
}

#[test]
fn a_header_says_which_column_is_which() {
    let clean = admissions(&with_keys("n1 EK1 192.0.2.1 ::2\nn2 EK2")).unwrap();
    for text in [
        "NAME,Fingerprint,IP\nn1,EK1,192.0.2.1,::2\nn2,EK2\n",
        "Our nodes;;\r\n;;\r\nIP address;EK;Node\r\n\"192.0.2.1/24\r\n::2/64\";EK1;n1\r\n;;\r\n;EK2;n2",
        "sep=;\n#;Rack #;host name;ek;IP 1;IP 2\n1;\"#3, top\";n1;EK1;192.0.2.1;::2\n# n3;x\n2;#NV;n2;EK2;-;",
        "Notes\tName\tHost\tEK\tIPv4\tIPv6\nold; slow\tn1\tx\tEK1\t192.0.2.1\t::2 # new\n\tn2\ty\tEK2\t\t",
        "name,ek,ip,\nn1,EK1,192.0.2.1,::2\nn2,EK2,,",
        "name,ek,ip\nn1,EK1,\"192.0.2.1 # old\n::2\"\nn2,EK2",
        "name ek ip\nn1 EK1 192.0.2.1 ::2 # rack 4\nname ek ip\nn2 EK2",
        "NAME  STATE    EK   ADDRESSES      VERSION  PROBLEM\n\
         n1    online   EK1  192.0.2.1,::2  0.1.0    -\n\
         n2    offline  EK2  -              -        its agent is not connected; run `authkey status`",
    ] {
        assert_eq!(admissions(&with_keys(text)).unwrap(), clean, "{text}");
    }
    let list =
        super::admissions(&with_keys("name,BMC,ek,ip,\nn1,10.9.0.1,EK1,192.0.2.1,")).unwrap();
    assert_eq!((list.ignored_columns, list.rows[0].addresses.len()), (vec!["BMC".into()], 1));

    let clean = bindings("d1 p0 n1 02:00:00:00:00:01 192.0.2.1 7").unwrap();
    let sheet =
        "Cabling\nVLAN ID,Host,Rack,MAC,IP,DPU,Port\n7,n1,4,02:00:00:00:00:01,192.0.2.1/24,d1,p0";
    assert_eq!(bindings(sheet).unwrap(), clean);
}

#[test]
fn nothing_is_dropped_in_silence() {
    for (text, fault) in [
        ("n1;EK1\nn2;EK2;#NV;192.0.2.2", "line 2: \"#NV\" is a spreadsheet"),
        ("n2\tEK2\t#Н/Д", "line 1: \"#Н/Д\" is a spreadsheet"),
        ("n2\tEK2\t#####", "line 1: \"#####\" is a spreadsheet"),
        ("n1;EK1\n#¡REF!;EK2", "line 2: \"#¡REF!\" is a spreadsheet"),
        ("name;ek;ip\n\n#WERT!;EK2;", "line 3: \"#WERT!\" is a spreadsheet"),
        ("name;ek;ip\nn2;EK2;#NV", "line 2: \"#NV\" is a spreadsheet"),
        ("name,ek\nn1,", "line 2: the column \"ek\" must have one"),
        ("name,ek\nn1,EK1,192.0.2.1", "line 2: the column \"ek\" must have one"),
        ("name,ek,Fabric\nn1,EK1,192.0.2.1", "line 2: the column \"Fabric\" has an address"),
        ("n1,EK1\nname,ek\nn2,EK2", "line 1: this row is above the header"),
        ("name state ek\nn1 pending EK1", "line 2: this node is pending"),
        ("name state ek\nn1 revoked EK1", "line 2: this node is revoked"),
        ("n1 EK1 192.0.2.0/24", "line 1: \"192.0.2.0/24\" is a network"),
        ("name,state,ek\nn1,Pending,EK1", "line 2: this node is pending"),
        ("r4,EK1,n1\nrack,ek,name\nr4,EK2,n2", "line 1: this row is above the header"),
        ("rack,name,ek\n#3,n1,EK1", "line 2: this may be a row or a comment"),
        ("name ek ip bmc\nn1 EK1 10.9.0.1", "line 2: it has fewer fields"),
        ("name,ek,notes\nn1,EK1,\"\nn2,EK2,\"", "line 2: a quote here"),
        ("name,ek\n", "it lists no"),
    ] {
        let error = admissions(&with_keys(text)).unwrap_err().to_string();
        assert!(error.starts_with(fault), "{text}: {error}");
    }
    let comments = "#TODO check\n#N3 EK2\n####\nn1 EK1 192.0.2.0/31 #R4";
    assert_eq!(admissions(&with_keys(comments)).unwrap().len(), 1);
}

#[test]
fn a_full_host_name_loses_its_domain() {
    let short = |name: &str| without_domain(&name.parse().unwrap()).to_string();
    assert_eq!(["n1.hpc.example", "n1", "192.0.2.1"].map(short), ["n1", "n1", "192.0.2.1"]);
}
