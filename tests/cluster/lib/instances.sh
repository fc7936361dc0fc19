# shellcheck shell=bash
# Two instances of the authority, on head and head2, with PostgreSQL on db.

# shellcheck disable=SC2034 # the cases use it
INSTANCES=(head head2)

# A site's own PostgreSQL, with TLS and passwords. Its tables are on a small disk of their own.
start_postgresql() {
    local programs=(/usr/lib/postgresql/*/bin) data=/var/lib/pg
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=db \
        -addext subjectAltName=DNS:db -addext basicConstraints=CA:FALSE \
        -keyout "$SETUP/database-tls.key" -out "$SETUP/database-ca.pem" 2>/dev/null
    on db sh -ec "install -d -o postgres -m 700 $data /mnt/tables
        mount -t tmpfs -o size=64m,uid=postgres tmpfs /mnt/tables"
    as postgres db "${programs[-1]}/initdb" --no-sync --no-locale --auth=peer --auth-host=reject "$data" >/dev/null
    on db install -o postgres -m 600 -t "$data" "$SETUP"/database-{tls.key,ca.pem}
    as postgres db sh -ec "echo 'hostssl all all all scram-sha-256' >>$data/pg_hba.conf
        mv $data/base /mnt/tables && ln -s /mnt/tables/base $data/base"
    on db sh -ec 'cat >/etc/systemd/system/pg.service; systemctl start pg' <<EOT
[Service]
Type=notify
User=postgres
RuntimeDirectory=postgresql
ExecStart=${programs[-1]}/postgres -D $data --listen_addresses=* --ssl=on \\
    --ssl_key_file=database-tls.key --ssl_cert_file=database-ca.pem
KillMode=mixed
KillSignal=SIGINT
Restart=always
EOT
}

# Follows docs/instances.md.
start_instances() {
    local host
    for host in head "${NODES[@]}"; do on "$host" cp /etc/authkey/authkey.toml{,.single}; done
    new_host db
    new_host head2
    install_node head2
    start_postgresql
    openssl rand -hex 16 >"$SETUP/database.password"
    run_page "$CHECKOUT/docs/instances.md"
    await_online "${NODES[@]}"
}

# Goes back to one authority with SQLite, as that page says.
stop_instances() {
    local host
    reconnect head
    remove_host head2
    on head sh -ec 'systemctl stop authkey-authority; authkey authority backup /root/last'
    remove_host db
    for host in head "${NODES[@]}"; do on "$host" mv /etc/authkey/authkey.toml{.single,}; done
    on head sh -ec 'authkey authority restore /root/last; rm /root/last; systemctl start authkey-authority'
    for host in "${NODES[@]}"; do on "$host" systemctl restart authkey-agent; done
    await_online "${NODES[@]}"
}

# cut_off HOST MATCH: drops the packets to HOST that nft's MATCH describes, until `reconnect HOST`.
cut_off() {
    on "$1" nft "add table ip cut; add chain ip cut input { type filter hook input priority 0; };
        add rule ip cut input $2 drop"
}
reconnect() { on "$1" nft flush ruleset; }
