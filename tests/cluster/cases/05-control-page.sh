# shellcheck shell=bash disable=SC2016
# run_page runs the marked blocks where they say, and fails rather than skip one.

rm -f "$SETUP/ran"
cat >page.md <<'EOT'
<!-- on: all -->
```sh
hostname >>ran
```
```sh
echo unmarked >>ran
```
1. In a list:
   <!-- on: nodes -->

   ```sh
   cat >>ran <<END
   $(hostname)
   END
   ```
<!-- on: head as alice -->
```sh
test "$(id -un)@$(hostname)" = alice@head
```
EOT
run_page page.md
prints 'head n1 n2 n3 n1 n2 n3' xargs <"$SETUP/ran"
rm "$SETUP/ran"

try_page() { (run_page <(printf '%b' "$1")); }
try_page '<!-- on: head -->\n```sh\ntrue\n```\n'
expect_status 1 try_page '<!-- on: head -->\n```sh\nfalse\ntrue\n```\n'
expect_status 1 try_page '<!-- on: elsewhere -->\n```sh\ntrue\n```\n'
expect_status 1 try_page '<!-- on: head -->\n```console\ntrue\n```\n'
expect_status 1 try_page '<!-- on: head -->\n```sh\ntrue\n'
expect_status 1 try_page '```sh\ntrue\n```\n'
