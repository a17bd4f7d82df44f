#include "dpdk/port_choice.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "optireduce/error.h"
#include "tests/core/link/scratch_folder.h"

namespace optireduce::detail::dpdk {
namespace {

using Kind = PortChoice::Kind;
using testing::AllOf;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kDevice = "sys/bus/pci/devices/0000:3b:00.0";

/// Chooses among the devices of a made-up sysfs.
class ChoosePorts : public testing::Test {
 protected:
  void add_device(const std::string& driver) const {
    sysfs_.write(kDevice + "/numa_node", "1\n");
    const std::string link = sysfs_.path() + "/" + kDevice + "/driver";
    std::filesystem::remove(link);
    std::filesystem::create_symlink("../drivers/" + driver, link);
  }

  std::vector<PortChoice> choose(const std::string& device, const Nic& nic = {}) const {
    return choose_ports({.dpdk_device = device}, interface_, nic, sysfs_.path());
  }

  ScratchFolder sysfs_;
  Interface interface_{.name = "ens17", .ip = *IpAddress::parse("192.0.2.1"), .mtu = 9216};
};

TEST_F(ChoosePorts, ANicThatOnlyTheKernelCanDriveGetsAVirtualPortOnItsNode) {
  add_device("ena");
  const auto choices = choose("", {"ena", "0000:3b:00.0"});
  ASSERT_THAT(choices, ElementsAre(Field(&PortChoice::kind, Kind::kPacket)));
  EXPECT_THAT(choices[0].devargs, HasSubstr("iface=ens17"));
  EXPECT_EQ(choices[0].numa_node, 1);
  EXPECT_EQ(choices[0].mtu, 9000U);
}

TEST_F(ChoosePorts, ANicThatCanBeSharedIsTriedFirst) {
  add_device("mlx5_core");
  EXPECT_THAT(choose("", {"mlx5_core", "0000:3b:00.0"}),
              ElementsAre(Field(&PortChoice::devargs, "0000:3b:00.0"),
                          Field(&PortChoice::kind, Kind::kPacket)));
}

TEST_F(ChoosePorts, ANamedDeviceHasNoFallback) {
  add_device("vfio-pci");
  EXPECT_THAT(
      choose("3B:00.0,rx_vec_en=1"),
      ElementsAre(AllOf(Field(&PortChoice::kind, Kind::kPci), Field(&PortChoice::numa_node, 1),
                        Field(&PortChoice::ip, std::nullopt))));
  EXPECT_THAT(choose("net_memif0,role=server"),
              ElementsAre(Field(&PortChoice::kind, Kind::kVirtual)));
}

TEST_F(ChoosePorts, ANamedDeviceThatTheKernelHoldsIsAnError) {
  add_device("ixgbe");
  EXPECT_THAT([&] { choose("0000:3b:00.0"); },
              ThrowsMessage<Error>(
                  AllOf(HasSubstr("bound to ixgbe"), HasSubstr("--bind=vfio-pci 0000:3b:00.0"))));
}

TEST_F(ChoosePorts, TheNicThatCarriesTcpIsNotAskedFor) {
  add_device("ixgbe");
  const Nic nic{"ixgbe", "0000:3b:00.0"};
  EXPECT_THAT([&] { choose("3b:00.0", nic); },
              ThrowsMessage<Error>(HasSubstr("unset OPTIREDUCE_DPDK_DEVICE")));
}

TEST_F(ChoosePorts, ADeviceWithNoIommuGetsPhysicalAddresses) {
  add_device("vfio-pci");
  EXPECT_FALSE(choose("3b:00.0")[0].physical_addresses);
  add_device("uio_pci_generic");
  EXPECT_TRUE(choose("3b:00.0")[0].physical_addresses);
  sysfs_.write("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y\n");
  add_device("vfio-pci");
  EXPECT_TRUE(choose("3b:00.0")[0].physical_addresses);
  add_device("mlx5_core");
  EXPECT_FALSE(choose("3b:00.0")[0].physical_addresses);
}

TEST_F(ChoosePorts, VfioNeedsTheFileOfItsGroup) {
  add_device("vfio-pci");
  sysfs_.write("groups/7/type", "DMA\n");
  std::filesystem::create_symlink(sysfs_.path() + "/groups/7",
                                  sysfs_.path() + "/" + kDevice + "/iommu_group");
  EXPECT_THAT([&] { choose("3b:00.0"); }, ThrowsMessage<Error>(HasSubstr("needs /dev/vfio/7,")));
  sysfs_.write("dev/vfio/7", "");
  EXPECT_EQ(choose("3b:00.0").size(), 1U);
  sysfs_.write("groups/7/name", "vfio-noiommu\n");
  EXPECT_THAT([&] { choose("3b:00.0"); }, ThrowsMessage<Error>(HasSubstr("/dev/vfio/noiommu-7,")));
}

TEST_F(ChoosePorts, UioNeedsAnIommuToPassItThrough) {
  add_device("igb_uio");
  sysfs_.write(kDevice + "/iommu_group/type", "DMA-FQ\n");
  EXPECT_THAT([&] { choose("3b:00.0"); }, ThrowsMessage<Error>(HasSubstr("iommu=pt")));
  sysfs_.write(kDevice + "/iommu_group/type", "identity\n");
  EXPECT_EQ(choose("3b:00.0").size(), 1U);
}

TEST_F(ChoosePorts, AnInterfaceThatIsNotEthernetIsAnError) {
  EXPECT_THAT([&] { choose("", {.ethernet = false}); },
              ThrowsMessage<Error>(HasSubstr("needs Ethernet")));
}

TEST_F(ChoosePorts, AMissingDeviceIsAnError) {
  EXPECT_THAT([&] { choose("0000:3b:00.0"); }, ThrowsMessage<Error>(HasSubstr("no PCI device")));
}

TEST_F(ChoosePorts, AnInterfaceWithoutIpv4IsAnError) {
  interface_.ip = *IpAddress::parse("2001:db8::1");
  EXPECT_THAT([&] { choose(""); }, ThrowsMessage<Error>(HasSubstr("needs an IPv4 address")));
}

}  // namespace
}  // namespace optireduce::detail::dpdk
