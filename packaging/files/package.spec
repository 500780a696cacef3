# builder/rpm.py fills in the blanks. The files are ready, so nothing is compiled, stripped or scanned.
Name: $name
Version: $version
Release: $release
Summary: $summary
# rpm insists on this tag. The word is SPDX's for "no statement is made".
License: NOASSERTION
AutoReqProv: no
# util-linux holds the `kill` of the unit's ExecReload.
Requires: glibc >= $glibc, util-linux

%description
$description

%install
cp -al %{staged}/. %{buildroot}

%post
$postinstall
%preun
$preremove
%posttrans
$posttrans
%files
%defattr(-,root,root,-)
/usr/bin/reconciler
/usr/lib/$name
%dir /etc/$name
%config(noreplace) /etc/$name/reconciler.toml
%doc /usr/share/doc/$name
%doc /usr/share/man/man1/reconciler.1.gz
# Whole folders, since a node may lack the shell that would own them.
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
